#include "group/agree.h"

#include <gradsync/collectives.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash.h"

struct verdict {
    int32_t rank; /* the first that differs from rank 0, or NO_RANK */
    char theirs[CLAIM_TEXT_MAX], first[CLAIM_TEXT_MAX];
};

static gsync_status gather_bytes(void *group, const void *send, void *recv, size_t bytes_per_rank, int root) {
    return gsync_gather(group, send, recv, bytes_per_rank, GSYNC_U8, root);
}

static gsync_status broadcast_bytes(void *group, void *buffer, size_t bytes, int root) {
    return gsync_broadcast(group, buffer, bytes, GSYNC_U8, root);
}

struct channel channel_of(gsync_group *group) {
    return (struct channel){group, gsync_rank(group), gsync_world_size(group), gather_bytes, broadcast_bytes};
}

uint64_t claims_digest(claim_writer *write, const void *context) {
    uint64_t sum = 0;
    char text[CLAIM_TEXT_MAX];
    for (size_t i = 0; write(context, i, text); i++) sum = hash_bytes(text, strlen(text), sum);
    return sum;
}

static gsync_status compare(const struct channel *channel, const char *mine, char (*all)[CLAIM_TEXT_MAX],
                            struct verdict *verdict) {
    *verdict = (struct verdict){.rank = NO_RANK};
    TRY(channel->gather(channel->context, mine, all, CLAIM_TEXT_MAX, 0));
    memcpy(verdict->first, mine, CLAIM_TEXT_MAX);
    for (int rank = 1; all && rank < channel->ranks && verdict->rank == NO_RANK; rank++) {
        if (memcmp(all[rank], mine, CLAIM_TEXT_MAX) == 0) continue;
        verdict->rank = rank;
        memcpy(verdict->theirs, all[rank], CLAIM_TEXT_MAX);
    }
    TRY(channel->broadcast(channel->context, verdict, sizeof *verdict, 0));
    verdict->theirs[CLAIM_TEXT_MAX - 1] = verdict->first[CLAIM_TEXT_MAX - 1] = '\0';
    return GSYNC_OK;
}

gsync_status claims_explain(const struct channel *channel, const char *subject, claim_writer *write,
                            const void *context) {
    char(*all)[CLAIM_TEXT_MAX] = channel->rank == 0 ? calloc((size_t)channel->ranks, sizeof *all) : NULL;
    if (channel->rank == 0 && !all) return FAIL_MEMORY("comparing the ranks");
    struct verdict verdict;
    gsync_status status;
    size_t index = 0;
    do {
        char mine[CLAIM_TEXT_MAX] = {0};
        write(context, index++, mine);
        status = compare(channel, mine, all, &verdict);
    } while (status == GSYNC_OK && verdict.rank == NO_RANK && verdict.first[0]);
    free(all);
    TRY(status);
    if (verdict.rank == NO_RANK) return FAIL(GSYNC_ERR_MISMATCH, "%s differ between ranks", subject);
    return FAIL_RANK(GSYNC_ERR_MISMATCH, verdict.rank, "%s differ: rank %d has %s, but rank 0 has %s",
                     subject, verdict.rank, verdict.theirs, verdict.first);
}

bool plan_claim(const void *plan, size_t index, char text[CLAIM_TEXT_MAX]) {
    const struct plan *listed = plan;
    char shape[SHAPE_TEXT_MAX];
    if (index < listed->slot_count)
        snprintf(text, CLAIM_TEXT_MAX, "tensor %zu as %s", index,
                 shape_describe(&listed->slots[index].shape, shape));
    else if (index == listed->slot_count) snprintf(text, CLAIM_TEXT_MAX, "only %zu tensors", index);
    return index <= listed->slot_count;
}
