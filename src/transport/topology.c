#include "transport/topology.h"

#include <stdlib.h>

#include "base/error.h"

static int by_key_then_rank(const void *a, const void *b, void *keys) {
    int x = *(const int *)a, y = *(const int *)b;
    const int *key = keys;
    return key[x] != key[y] ? (key[x] > key[y]) - (key[x] < key[y]) : x - y;
}

/* Sorts `order`, and sets `lowest` to the lowest rank on each rank's host. */
static void order_by_host(const int *labels, int size, int *order, int *lowest) {
    for (int rank = 0; rank < size; rank++) order[rank] = rank;
    qsort_r(order, size, sizeof *order, by_key_then_rank, (void *)labels);
    for (int i = 0; i < size; i++) {
        bool same = i > 0 && labels[order[i]] == labels[order[i - 1]];
        lowest[order[i]] = same ? lowest[order[i - 1]] : order[i];
    }
    qsort_r(order, size, sizeof *order, by_key_then_rank, lowest);
}

gsync_status topology_create(const int *labels, int size, int local_size, struct topology *topology) {
    int *memory = calloc(4 * (size_t)size + 1, sizeof *memory);
    if (!memory) return FAIL_MEMORY("the list of hosts");
    struct topology made = {.size = size,
                            .order = memory,
                            .position = memory + size,
                            .host = memory + 2 * size,
                            .starts = memory + 3 * size};
    order_by_host(labels, size, made.order, made.host);
    for (int position = 0, run = 0; position < size; position++) {
        int rank = made.order[position];
        if (position == 0 || labels[rank] != labels[made.order[position - 1]] || run == local_size) {
            made.starts[made.hosts++] = position;
            run = 0;
        }
        made.position[rank] = position;
        made.host[rank] = made.hosts - 1;
        if (++run > made.max_local_size) made.max_local_size = run;
    }
    made.starts[made.hosts] = size;
    *topology = made;
    return GSYNC_OK;
}

void topology_destroy(struct topology *topology) { free(topology->order); }
