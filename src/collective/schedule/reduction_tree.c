#include "collective/schedule/reduction_tree.h"

#include <stdlib.h>

#include "base/error.h"

/* A rank that drops out alone sends to every holder of the other side. So an uneven tree limits the number of
 * holders, and with it the number of connections. Each level past the limit moves a 64th of the data. */
enum { UNEVEN_HOLDERS_MAX = 64, HOST_HOLDERS_MAX = 4 };

/* A subtree's holders are listed in tree->holders from index `first`, which is its first position. */
struct subtree {
    int first, ranks, holders, height;
};

struct tree_builder {
    const struct topology *topology;
    struct reduction_tree *tree;
    int rank, host_limit, limit;
    int *spare;
};

static int index_in(const struct tree_builder *builder, struct subtree node) {
    int position = builder->topology->position[builder->rank];
    if (position < node.first || position >= node.first + node.ranks) return -1;
    for (int i = 0; i < node.holders; i++)
        if (builder->tree->holders[node.first + i] == builder->rank) return i;
    return -1;
}

static void add_level(struct tree_builder *builder, struct subtree mine, struct subtree theirs,
                      struct tree_level level) {
    struct reduction_tree *tree = builder->tree;
    level.index = index_in(builder, mine);
    if (level.index < 0) return;
    const int *others = tree->holders + theirs.first;
    level.left = mine.first < theirs.first;
    level.peer_sends_input = theirs.ranks == 1;
    level.holders = mine.holders;
    if (level.kind == LEVEL_SEND)
        memcpy(tree->receivers, others + level.index * level.fan, level.fan * sizeof *others);
    else level.peer = others[level.index / level.fan];
    tree->levels[tree->level_count++] = level;
}

static struct subtree merge(struct tree_builder *builder, struct subtree left, struct subtree right,
                            int limit) {
    int *holders = builder->tree->holders, round = left.height > right.height ? left.height : right.height;
    struct subtree both = {left.first, left.ranks + right.ranks, 0, round + 1};
    if (left.holders == right.holders && 2 * left.holders <= limit) {
        struct tree_level swap = {.kind = LEVEL_EXCHANGE, .round = round, .fan = 1};
        add_level(builder, left, right, swap);
        add_level(builder, right, left, swap);
        both.holders = 2 * left.holders;
        for (int i = 0; i < both.holders; i++)
            builder->spare[i] = holders[(i % 2 ? right : left).first + i / 2];
        memcpy(holders + both.first, builder->spare, both.holders * sizeof *holders);
        return both;
    }
    struct subtree receiver = right.holders > left.holders ? right : left,
                   sender = receiver.first == left.first ? right : left;
    int fan = receiver.holders / sender.holders;
    add_level(builder, receiver, sender,
              (struct tree_level){.kind = LEVEL_RECEIVE, .round = round, .fan = fan});
    add_level(builder, sender, receiver, (struct tree_level){.kind = LEVEL_SEND, .round = round, .fan = fan});
    both.holders = receiver.holders;
    memmove(holders + both.first, holders + receiver.first, both.holders * sizeof *holders);
    if (both.height > builder->tree->drop_height) builder->tree->drop_height = both.height;
    return both;
}

static struct subtree build_host(struct tree_builder *builder, int first, int ranks) {
    if (ranks == 1) return (struct subtree){first, 1, 1, 0};
    int split = sum_tree_split(ranks);
    struct subtree left = build_host(builder, first, split),
                   right = build_host(builder, first + split, ranks - split);
    return merge(builder, left, right, builder->host_limit);
}

static struct subtree build_hosts(struct tree_builder *builder, int first, int hosts) {
    const struct topology *topology = builder->topology;
    if (hosts == 1) return build_host(builder, topology->starts[first], topology_host_size(topology, first));
    int split = sum_tree_split(hosts);
    struct subtree left = build_hosts(builder, first, split),
                   right = build_hosts(builder, first + split, hosts - split);
    return merge(builder, left, right, builder->limit);
}

gsync_status reduction_tree_create(const struct topology *topology, int rank, enum reduction_tree_kind kind,
                                   struct reduction_tree *tree) {
    int size = topology->size, ends = topology_endpoints(topology);
    int *memory = malloc(3 * (size_t)size * sizeof *memory);
    if (!memory) return FAIL_MEMORY("the sum tree");
    *tree = (struct reduction_tree){.kind = kind, .holders = memory, .receivers = memory + size};
    memcpy(tree->holders, topology->order, size * sizeof *memory);

    struct tree_builder builder = {topology, tree, rank, .spare = memory + 2 * size};
    builder.limit = kind == TREE_ONE_HOLDER ? 1 : (ends & (ends - 1)) == 0 ? size : UNEVEN_HOLDERS_MAX;
    /* If holders keep whole blocks, each host gets one holder, so that its data crosses the network once. */
    builder.host_limit = topology->hosts == 1 ? builder.limit : kind == TREE_HALVING ? HOST_HOLDERS_MAX : 1;
    struct subtree top = build_hosts(&builder, 0, topology->hosts);
    tree->height = top.height;
    tree->holder_count = top.holders;
    return GSYNC_OK;
}

void reduction_tree_destroy(struct reduction_tree *tree) { free(tree->holders); }
