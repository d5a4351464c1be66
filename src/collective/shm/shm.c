#include <stdlib.h>

#include "base/copy.h"
#include "collective/shm/state.h"

enum {
    /* Past this, in all that a rank reads, sharing out the sums is worth a second hand-off. */
    POSTED_SUM_BYTES = 4 << 10,
    POSTED_COPY_BYTES = 8 << 10
};

static void find_places(struct direct *direct) {
    for (int rank = 0; rank < direct->size; rank++) {
        struct places *places = &direct->places[rank];
        for (unsigned turn = 0; turn < COUNT_OF(places->posts); turn++)
            places->posts[turn] = &desk_of(direct, rank, turn)->posts[direct->size == 2 ? 0 : turn];
        for (unsigned used = 0; used < COUNT_OF(places->trays); used++)
            places->trays[used] = desk_of(direct, rank, used / 2)->trays[used % 2];
    }
}

gsync_status direct_create(struct team *team, struct direct **direct) {
    struct direct *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a group");
    *made = (struct direct){.team = team,
                            .memory = team->segment.memory,
                            .rank = team->rank,
                            .size = team->size,
                            .places = calloc(team->size, sizeof *made->places),
                            .views = calloc(team->size, sizeof *made->views),
                            .inputs = calloc(team->size, sizeof *made->inputs),
                            .outputs = calloc(team->size, sizeof *made->outputs),
                            .claims = calloc(team->size, sizeof *made->claims)};
    if (!made->places || !made->views || !made->inputs || !made->outputs || !made->claims) {
        direct_destroy(made);
        return FAIL_MEMORY("a group");
    }
    find_places(made);
    *direct = made;
    return GSYNC_OK;
}

void direct_destroy(struct direct *direct) {
    if (!direct) return;
    free(direct->places);
    free(direct->views);
    free(direct->inputs);
    free(direct->outputs);
    free(direct->claims);
    free(direct);
}

void put_out(struct direct *direct, const struct task *task, void *to, const void *from, size_t bytes) {
    if (is_one_way(task) && bytes > TINY_BYTES) copy_bytes_away(to, from, bytes, &direct->distance);
    else copy_bytes(to, from, bytes);
}

void take_in(const struct direct *direct, const struct task *task, void *to, const void *from, size_t bytes) {
    if (direct->size == 2 && !is_one_way(task)) copy_bytes_taken(to, from, bytes);
    else copy_bytes(to, from, bytes);
}

static size_t elements_passed_on(const struct task *task, int size, int rank, bool posted) {
    size_t input = input_count(task, size, rank), own = task_part(task, size, rank).count;
    switch (task->kind) {
    case CALL_ALLREDUCE: return input + own * (size - 2);
    case CALL_REDUCE: return rank != task->root ? input : posted ? 0 : input - own;
    case CALL_GATHER: return input;
    default: return is_dealt_out(task) ? input - min_size(own, input) : input * (size - 1);
    }
}

size_t direct_small_bytes(const struct direct *direct) { return within_chunk(direct, POSTED_SUM_BYTES); }

gsync_status direct_run(struct direct *direct, const struct task *task) {
    if (task->kind == CALL_BARRIER) return direct_check(direct, &task->id);
    const struct movement *movement = task_reduces(task) ? &REDUCING : &COPYING;
    size_t element = dtype_size(task->dtype), longest = longest_input(task, direct->size) * element;
    bool posted = longest <= within_chunk(direct, task_reduces(task) ? POSTED_SUM_BYTES : POSTED_COPY_BYTES);
    if (posted && task->kind == CALL_ALLREDUCE) return direct_small_allreduce(direct, task);
    TRY(posted ? run_in_posts(direct, task, movement, longest) : run_in_rounds(direct, task, movement));
    tally(&direct->team->sent_bytes, elements_passed_on(task, direct->size, direct->rank, posted) * element);
    return GSYNC_OK;
}
