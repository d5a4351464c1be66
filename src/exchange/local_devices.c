/* What the exchange keeps on each local device for all paths: two queues, and the encoded sum trees that
 * make a reduction deterministic. */
#include <stdlib.h>

#include "base/types.h"
#include "exchange/state.h"
#include "group/group.h"

/* Joins adjacent subtrees into one sum tree. Subtree i ends just before entry ends[i]. In postfix order,
 * an inner node is counted at the last leaf below it. */
static void join_subtrees(uint32_t *tree, const int *ends, int count) {
    if (count == 1) return;
    int left = sum_tree_split(count);
    join_subtrees(tree, ends, left);
    join_subtrees(tree, ends + left, count - left);
    tree[ends[count - 1] - 1]++;
}

/* Encodes the tree that sums the devices of a rank, then the ranks of a host, then the hosts. `order`
 * lists the ranks host by host, and host h begins at starts[h]. `ends` is scratch, with an entry for each
 * device or rank. */
static void encode_sum_tree(uint32_t *tree, int devices, const int *order, const int *starts, int hosts,
                            int *ends) {
    for (int place = 0; place < starts[hosts]; place++) {
        for (int d = 0; d < devices; d++) {
            tree[place * devices + d] = (uint32_t)(order[place] * devices + d) << TREE_INDEX_SHIFT;
            ends[d] = place * devices + d + 1;
        }
        join_subtrees(tree, ends, devices);
    }
    for (int place = 0; place < starts[hosts]; place++) ends[place] = (place + 1) * devices;
    for (int h = 0; h < hosts; h++) join_subtrees(tree, ends + starts[h], starts[h + 1] - starts[h]);
    for (int h = 0; h < hosts; h++) ends[h] = starts[h + 1] * devices;
    join_subtrees(tree, ends, hosts);
}

static gsync_status open_local_device(struct exchange_device *local, const uint32_t *trees,
                                      size_t tree_bytes) {
    TRY(gsync_queue_create(local->device, &local->outbound));
    TRY(gsync_queue_create(local->device, &local->inbound));
    TRY(gsync_device_alloc(local->device, tree_bytes, &local->trees));
    return device_write_now(local->device, local->outbound, local->trees, trees, tree_bytes);
}

gsync_status local_devices_open(gsync_exchange *exchange) {
    static const int ONE_RANK[] = {0, 1};
    const int *order = ONE_RANK, *starts = ONE_RANK;
    int devices = exchange->devices,
        hosts = exchange->group ? group_sum_tree(exchange->group, &order, &starts) : 1;
    size_t entries = (size_t)devices * (exchange->ranks + 1);
    uint32_t *trees = calloc(entries, sizeof *trees);
    int *ends = calloc(entries, sizeof *ends);
    gsync_status status = trees && ends ? GSYNC_OK : FAIL_MEMORY("an exchange");
    if (status == GSYNC_OK) {
        encode_sum_tree(trees, devices, ONE_RANK, ONE_RANK, 1, ends);
        encode_sum_tree(trees + devices, devices, order, starts, hosts, ends);
    }
    for (int d = 0; d < devices && status == GSYNC_OK; d++) {
        exchange->local[d].device = exchange->args.devices[d];
        status = open_local_device(&exchange->local[d], trees, entries * sizeof *trees);
    }
    free(trees);
    free(ends);
    return status;
}

void local_devices_close(gsync_exchange *exchange) {
    for (int d = 0; d < exchange->devices; d++) {
        gsync_queue_destroy(exchange->local[d].device, exchange->local[d].outbound);
        gsync_queue_destroy(exchange->local[d].device, exchange->local[d].inbound);
        gsync_device_free(exchange->local[d].device, exchange->local[d].trees.handle);
    }
}

gsync_status exchange_sum_gathered(gsync_exchange *exchange, int device, gsync_queue *queue,
                                   gsync_memory gathered, size_t count, gsync_dtype dtype, int divisor,
                                   gsync_memory to) {
    const struct exchange_device *local = &exchange->local[device];
    struct tree_reduction how = {.out = to,
                                 .mine = gathered,
                                 .others = gathered,
                                 .tree = memory_at(local->trees, exchange->devices * sizeof(uint32_t)),
                                 .stride = count,
                                 .inputs = exchange->ranks * exchange->devices,
                                 .in_type = dtype,
                                 .out_type = dtype,
                                 .op = GSYNC_SUM,
                                 .divisor = divisor};
    return vector_combine(local->device, queue, &how, count);
}
