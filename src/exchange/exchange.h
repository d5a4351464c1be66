/* What reducers may know of an exchange, beyond the public calls. */
#ifndef EXCHANGE_EXCHANGE_H
#define EXCHANGE_EXCHANGE_H

#include <gradsync/exchange.h>

enum { EXCHANGE_DEVICES_MAX = 64 };

/* What an exchange is made from. */
struct exchange_recipe {
    gsync_exchange_config config;
    int count;
    gsync_device *devices[EXCHANGE_DEVICES_MAX];
};

const struct exchange_recipe *exchange_recipe(const gsync_exchange *exchange);

/* Collective. `group` is used as it is rather than duplicated, and must outlive the exchange. */
gsync_status exchange_open(const struct exchange_recipe *recipe, gsync_group *group,
                           gsync_exchange **exchange);

/* As in the statistics. Compressed data always takes our own path, past the exchange's calls. */
gsync_device_path exchange_path(const gsync_exchange *exchange);
void exchange_note_own_path(gsync_exchange *exchange);

/* Waits for the event, but not past the group's failure or timeout, or an interrupt. */
gsync_status exchange_wait(gsync_exchange *exchange, gsync_event *event);

/* The same for all that is on a queue. A copy to or from the host cannot be given up once it is queued, so
 * this comes before one that may lie behind the caller's kernels. */
gsync_status exchange_wait_queue(gsync_exchange *exchange, gsync_device *device, gsync_queue *queue);

/* After a failure: gives what is queued before the event a moment to end, since it may still write to memory
 * that the caller is about to get back. The last error stays as it is. */
void exchange_let_end(gsync_event *event);

/* The two halves of an all-reduce that is compressed between ranks. Both are local. The first sums the
 * devices' buffers into `total` on device 0, which is of dtype_wide(dtype). The second copies buffers[0] to
 * the other devices. */
gsync_status exchange_sum_locally(gsync_exchange *exchange, const gsync_memory *buffers, size_t count,
                                  gsync_dtype dtype, gsync_memory total, gsync_queue *const *queues);
gsync_status exchange_spread_locally(gsync_exchange *exchange, const gsync_memory *buffers, size_t count,
                                     gsync_dtype dtype, gsync_queue *const *queues);

/* Local. Queues the sum, along the tree and over `divisor`, of what an all-gather left on one device. */
gsync_status exchange_sum_gathered(gsync_exchange *exchange, int device, gsync_queue *queue,
                                   gsync_memory gathered, size_t count, gsync_dtype dtype, int divisor,
                                   gsync_memory to);

#endif
