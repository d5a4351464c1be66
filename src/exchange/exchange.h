/* What reducers may know of an exchange, beyond the public calls. */
#ifndef EXCHANGE_EXCHANGE_H
#define EXCHANGE_EXCHANGE_H

#include <gradsync/exchange.h>

/* The same devices and settings over `group`, which is used as it is rather than duplicated, and must
 * outlive the result. Collective. This is how a reducer gets a channel of its own. */
gsync_status exchange_clone(const gsync_exchange *original, gsync_group *group, gsync_exchange **clone);

int exchange_device_count(const gsync_exchange *exchange);
gsync_device *exchange_device(const gsync_exchange *exchange, int index);

/* The two halves of an all-reduce that is compressed between ranks. Both are local. The first sums the
 * devices' buffers into `total` on device 0, which is of dtype_wide(dtype) and may be buffers[0] if that is
 * the same. The second copies buffers[0] to the other devices. */
gsync_status exchange_sum_locally(gsync_exchange *exchange, const gsync_memory *buffers, size_t count,
                                  gsync_dtype dtype, gsync_memory total, gsync_queue *const *queues);
gsync_status exchange_spread_locally(gsync_exchange *exchange, const gsync_memory *buffers, size_t count,
                                     gsync_dtype dtype, gsync_queue *const *queues);

#endif
