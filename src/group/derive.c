/* gsync_group_split and gsync_group_duplicate, which are MPI_Comm_split and MPI_Comm_dup. */
#include <stdlib.h>

#include "base/hash.h"
#include "group/agree.h"
#include "group/state.h"

/* All-gathers `count` numbers from each rank into *all, as one call of `kind`. The caller frees *all. Sets
 * *id to a number that no other call of the job gives. */
static gsync_status exchange(gsync_group *group, enum call_kind kind, const int64_t *mine, size_t count,
                             int64_t **all, uint64_t *id) {
    *all = calloc(count * group->comm.base.size, sizeof **all);
    if (!*all) return health_fail(group->health, FAIL_MEMORY("a new group"));
    struct collective_call call = {.args = {.signature.kind = (uint8_t)kind,
                                            .kind = CALL_ALLGATHER,
                                            .dtype = GSYNC_I64,
                                            .count = count,
                                            .send = (const char *)mine,
                                            .recv = (char *)*all}};
    TRY(queue_run(group, &call));
    *id = hash_add(group->health->id, call.args.signature.number);
    return GSYNC_OK;
}

static int by_key_then_rank(const void *a, const void *b, void *choices) {
    int x = *(const int *)a, y = *(const int *)b;
    int64_t difference = ((const int64_t *)choices)[2 * x + 1] - ((const int64_t *)choices)[2 * y + 1];
    return difference ? (difference > 0) - (difference < 0) : x - y;
}

static gsync_status open_part(gsync_group *group, int color, int64_t *choices, uint64_t id, int *members,
                              gsync_group **part) {
    int count = 0;
    for (int rank = 0; rank < group->comm.base.size; rank++)
        if (choices[2 * rank] == color) members[count++] = rank;
    qsort_r(members, count, sizeof *members, by_key_then_rank, choices);
    for (int i = 0; i < count; i++) members[i] = group->health->members[members[i]];
    return group_open(group->health->job, hash_add(id, color), members, count, group_config(group), NULL,
                      part);
}

gsync_status gsync_group_split(gsync_group *group, int color, int key, gsync_group **part) {
    TRY(group_check_healthy(group));
    if (!part) return FAIL(GSYNC_ERR_ARGUMENT, "split: part is NULL");
    /* This is allocated before the all-gather. After it, the other ranks wait in the new group, and would not
     * hear of a failure of this one. */
    int *members = malloc(group->comm.base.size * sizeof *members);
    if (!members) return health_fail(group->health, FAIL_MEMORY("a new group"));
    int64_t *choices;
    uint64_t id = 0;
    gsync_status status = exchange(group, CALL_SPLIT, (int64_t[]){color, key}, 2, &choices, &id);
    if (status == GSYNC_OK && color >= 0) status = open_part(group, color, choices, id, members, part);
    else if (status == GSYNC_OK) *part = NULL;
    free(choices);
    free(members);
    return status;
}

static gsync_status check_same_settings(const gsync_group *group, const int64_t *all) {
    size_t bytes = SHARED_FIELDS * sizeof *all;
    int rank = agree_first_differing(all, group->comm.base.size, bytes, bytes, 0), field = 0;
    if (rank == NO_RANK) return GSYNC_OK;
    const int64_t *theirs = all + rank * SHARED_FIELDS;
    while (theirs[field] == all[field]) field++;
    char who[RANK_TEXT_MAX];
    return health_fail(group->health,
                       FAIL_RANK(GSYNC_ERR_MISMATCH, rank,
                                 "duplicate: %s set %s to %lld, but rank 0 set it to %lld",
                                 health_describe(group->health, rank, who), config_field_name(field),
                                 (long long)theirs[field], (long long)all[field]));
}

gsync_status gsync_group_duplicate(gsync_group *group, const gsync_group_config *config,
                                   gsync_group **duplicate) {
    TRY(group_check_healthy(group));
    if (!duplicate) return FAIL(GSYNC_ERR_ARGUMENT, "duplicate: duplicate is NULL");
    gsync_group_config resolved;
    TRY(config_inherit(config, group_config(group), &resolved));
    int64_t mine[SHARED_FIELDS], *all;
    uint64_t id = 0;
    config_get_fields(&resolved, SHARED_FIELDS, mine);
    gsync_status status = exchange(group, CALL_DUPLICATE, mine, SHARED_FIELDS, &all, &id);
    if (status == GSYNC_OK) status = check_same_settings(group, all);
    free(all);
    TRY(status);
    struct health *health = group->health;
    return group_open(health->job, id, health->members, health->size, &resolved, health, duplicate);
}
