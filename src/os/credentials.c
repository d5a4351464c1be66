#include "os/credentials.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static bool read_peer(int fd, struct ucred *peer) {
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, peer, &(socklen_t){sizeof *peer}) == 0;
}

int unix_peer_pid(int fd) {
    struct ucred peer;
    return read_peer(fd, &peer) ? peer.pid : 0;
}

bool unix_peer_is_own_user(int fd) {
    struct ucred peer;
    return read_peer(fd, &peer) && peer.uid == geteuid();
}

/* The kernel lists each socket as "NUMBER: LOCAL REMOTE STATE QUEUES TIMER RETRIES USER ...". */
bool tcp_is_owned_by_user(uint32_t local_ip, int local_port, uint32_t remote_ip, int remote_port) {
    char wanted[48], line[256], user[16] = "";
    snprintf(wanted, sizeof wanted, ": %08X:%04X %08X:%04X 01 ", local_ip, local_port, remote_ip,
             remote_port);
    FILE *table = fopen("/proc/thread-self/net/tcp", "re");
    if (!table) return false;
    while (!*user && fgets(line, sizeof line, table)) {
        const char *found = strstr(line, wanted);
        if (found) sscanf(found + strlen(wanted), "%*s %*s %*s %15s", user);
    }
    fclose(table);
    return *user && strtoul(user, NULL, 10) == geteuid();
}
