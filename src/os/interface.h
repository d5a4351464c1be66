#ifndef OS_INTERFACE_H
#define OS_INTERFACE_H

#include <stdint.h>

/* Megabits a second of the network interface that holds the local address of `socket`; 0 if it does not
 * say, as loopback and many virtual ones do not. */
uint32_t interface_megabits(int socket);

#endif
