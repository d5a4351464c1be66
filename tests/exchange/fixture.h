#ifndef EXCHANGE_FIXTURE_H
#define EXCHANGE_FIXTURE_H

#include "device/fixture.h"

enum { NODE_DEVICES_MAX = 5 };

/* A rank's devices, each with a queue of the caller's own. */
struct node {
    int count;
    gsync_device *devices[NODE_DEVICES_MAX];
    gsync_queue *queues[NODE_DEVICES_MAX];
    gsync_exchange *exchange;
};

/* With `mixed`, the last device is the host. */
static inline struct node open_node(gsync_group *group, int count, bool mixed, gsync_exchange_config config) {
    struct node node = {.count = count};
    for (int d = 0; d < count; d++) {
        if (mixed && d == count - 1) CHECK_OK(gsync_device_open(NULL, &node.devices[d]));
        else node.devices[d] = open_device((group ? gsync_rank(group) : 0) * count + d);
        CHECK_OK(gsync_queue_create(node.devices[d], &node.queues[d]));
    }
    config.size = sizeof config;
    CHECK_OK(gsync_exchange_create(group, node.devices, count, &config, &node.exchange));
    return node;
}

static inline void close_node(struct node *node) {
    gsync_exchange_destroy(node->exchange);
    for (int d = 0; d < node->count; d++) {
        CHECK(allocated_on(node->devices[d]) == 0);
        gsync_queue_destroy(node->devices[d], node->queues[d]);
        gsync_device_destroy(node->devices[d]);
    }
}

static inline gsync_exchange_stats stats_of(const gsync_exchange *exchange) {
    gsync_exchange_stats stats = GSYNC_INIT(gsync_exchange_stats);
    CHECK_OK(gsync_exchange_get_stats(exchange, &stats));
    return stats;
}

#define OWN_PATH ((gsync_exchange_config){.path = GSYNC_DEVICE_PATH_OWN})

#endif
