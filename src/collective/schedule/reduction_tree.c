#include "collective/schedule/reduction_tree.h"

#include <stdlib.h>

#include "base/error.h"

/* A rank that drops out alone sends to every holder of the other side, so an uneven tree limits the
 * holders, and with them the connections. That costs a 64th of the data for each further level. */
enum { UNEVEN_HOLDERS_MAX = 64, HOST_HOLDERS_MAX = 4 };

/* A subtree: its holders are listed from its first place on. */
struct node {
    int first, ranks, holders, height;
};

struct builder {
    const struct topology *topology;
    struct ladder *ladder;
    int rank, host_limit, limit;
    int *spare;
};

static int index_in(const struct builder *builder, struct node node) {
    int place = builder->topology->place[builder->rank];
    if (place < node.first || place >= node.first + node.ranks) return -1;
    for (int i = 0; i < node.holders; i++)
        if (builder->ladder->holders[node.first + i] == builder->rank) return i;
    return -1;
}

static void add_rung(struct builder *builder, struct node mine, struct node theirs, struct rung rung) {
    struct ladder *ladder = builder->ladder;
    rung.index = index_in(builder, mine);
    if (rung.index < 0) return;
    const int *others = ladder->holders + theirs.first;
    rung.left = mine.first < theirs.first;
    rung.theirs_is_raw = theirs.ranks == 1;
    rung.holders = mine.holders;
    if (rung.kind == RUNG_GIVE)
        memcpy(ladder->takers, others + rung.index * rung.fan, rung.fan * sizeof *others);
    else rung.peer = others[rung.index / rung.fan];
    ladder->rungs[ladder->rung_count++] = rung;
}

static struct node merge(struct builder *builder, struct node left, struct node right, int limit) {
    int *holders = builder->ladder->holders, round = left.height > right.height ? left.height : right.height;
    struct node both = {left.first, left.ranks + right.ranks, 0, round + 1};
    if (left.holders == right.holders && 2 * left.holders <= limit) {
        struct rung swap = {.kind = RUNG_SWAP, .round = round, .fan = 1};
        add_rung(builder, left, right, swap);
        add_rung(builder, right, left, swap);
        both.holders = 2 * left.holders;
        for (int i = 0; i < both.holders; i++)
            builder->spare[i] = holders[(i % 2 ? right : left).first + i / 2];
        memcpy(holders + both.first, builder->spare, both.holders * sizeof *holders);
        return both;
    }
    struct node taker = right.holders > left.holders ? right : left,
                giver = taker.first == left.first ? right : left;
    int fan = taker.holders / giver.holders;
    add_rung(builder, taker, giver, (struct rung){.kind = RUNG_TAKE, .round = round, .fan = fan});
    add_rung(builder, giver, taker, (struct rung){.kind = RUNG_GIVE, .round = round, .fan = fan});
    both.holders = taker.holders;
    memmove(holders + both.first, holders + taker.first, both.holders * sizeof *holders);
    if (both.height > builder->ladder->drop_height) builder->ladder->drop_height = both.height;
    return both;
}

static struct node build_host(struct builder *builder, int first, int ranks) {
    if (ranks == 1) return (struct node){first, 1, 1, 0};
    int split = sum_tree_split(ranks);
    struct node left = build_host(builder, first, split),
                right = build_host(builder, first + split, ranks - split);
    return merge(builder, left, right, builder->host_limit);
}

static struct node build_hosts(struct builder *builder, int first, int hosts) {
    const struct topology *topology = builder->topology;
    if (hosts == 1) return build_host(builder, topology->starts[first], topology_host_size(topology, first));
    int split = sum_tree_split(hosts);
    struct node left = build_hosts(builder, first, split),
                right = build_hosts(builder, first + split, hosts - split);
    return merge(builder, left, right, builder->limit);
}

gsync_status ladder_create(const struct topology *topology, int rank, enum ladder_kind kind,
                           struct ladder *ladder) {
    int size = topology->size, ends = topology_ends(topology);
    int *memory = malloc(3 * (size_t)size * sizeof *memory);
    if (!memory) return FAIL_MEMORY("the sum tree");
    *ladder = (struct ladder){.kind = kind, .holders = memory, .takers = memory + size};
    memcpy(ladder->holders, topology->order, size * sizeof *memory);

    struct builder builder = {topology, ladder, rank, .spare = memory + 2 * size};
    builder.limit = kind == LADDER_TREE ? 1 : (ends & (ends - 1)) == 0 ? size : UNEVEN_HOLDERS_MAX;
    /* With whole blocks, one holder on each host, so that its data crosses the network once. */
    builder.host_limit = topology->hosts == 1 ? builder.limit : kind == LADDER_HALVING ? HOST_HOLDERS_MAX : 1;
    struct node top = build_hosts(&builder, 0, topology->hosts);
    ladder->height = top.height;
    ladder->holder_count = top.holders;
    return GSYNC_OK;
}

void ladder_destroy(struct ladder *ladder) {
    free(ladder->holders);
    ladder->holders = NULL;
}
