/* Plain blocking loopback sockets, for tests that play a client from outside the job, or another program. */
#ifndef SUPPORT_SOCKETS_H
#define SUPPORT_SOCKETS_H

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "net/socket.h"
#include "support/ranks.h"

/* Tries until somebody listens. */
static inline int connect_to(struct address address) {
    struct sockaddr_storage raw;
    socklen_t length = address_to_raw(&address, &raw);
    for (;; clock_sleep(NS_PER_MS)) {
        int fd = socket(raw.ss_family, SOCK_STREAM, 0);
        if (connect(fd, (struct sockaddr *)&raw, length) == 0) return fd;
        close(fd);
    }
}

static inline struct address loopback(int port) { return address_loopback(FAMILY_IPV4, port); }

static inline bool is_tcp_listener(int fd) {
    int listening = 0;
    socklen_t length = sizeof listening;
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &length);
    return listening && socket_local(fd).family != FAMILY_UNIX;
}

/* Returns the addresses of this process's TCP listeners. */
static inline struct address_list own_listeners(void) {
    struct address_list found = {0};
    for (int fd = 0; fd < 1024 && found.count < ADDRESSES_MAX; fd++)
        if (is_tcp_listener(fd)) found.at[found.count++] = socket_local(fd);
    return found;
}

static inline int count_entries(const char *folder) {
    DIR *listing = opendir(folder);
    CHECK(listing);
    int count = -2;
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}

/* Makes the group, uses it and destroys it. */
static inline void sum_ranks(const gsync_group_config *config) {
    gsync_group *group;
    CHECK_OK(gsync_group_create(config, &group));
    int64_t sum = gsync_rank(group), size = gsync_world_size(group);
    CHECK_OK(gsync_allreduce(group, &sum, &sum, 1, GSYNC_I64, GSYNC_SUM));
    CHECK(sum == size * (size - 1) / 2);
    gsync_group_destroy(group);
}

#define CHECK_NO_GROUP(config, status, words) \
    CHECK_ERROR(gsync_group_create(config, &(gsync_group *){NULL}), status, words)

static inline void run_ungrouped(struct ranks ranks, void (*body)(struct rank *self)) {
    ranks.no_group = true;
    run_ranks(ranks, body);
}

#endif
