/* Which process or user is at the other end of a connection within this host. */
#ifndef OS_CREDENTIALS_H
#define OS_CREDENTIALS_H

#include <stdbool.h>
#include <stdint.h>

/* For a Unix socket. The pid is 0 if the kernel does not say. */
int unix_peer_pid(int fd);
bool unix_peer_is_own_user(int fd);

/* Whether this user owns an established IPv4 socket with these two ends. The addresses are in network byte
 * order. */
bool tcp_is_owned_by_user(uint32_t local_ip, int local_port, uint32_t remote_ip, int remote_port);

#endif
