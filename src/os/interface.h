#ifndef OS_INTERFACE_H
#define OS_INTERFACE_H

#include <stdint.h>

/* Returns the speed, in megabits a second, of the network interface that holds the local address of `socket`.
 * Loopback and many virtual interfaces report none, and the result is then 0. */
uint32_t interface_megabits(int socket);

#endif
