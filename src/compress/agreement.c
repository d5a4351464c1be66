#include "compress/agreement.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "compress/compression.h"
#include "group/group.h"

enum { COUNT, DTYPE, CODEC, RATIO, DIVISOR, RANK, FIELDS, TERMS_TEXT_MAX = 256 };

static void describe(const struct sync *sync, const uint64_t terms[FIELDS], char text[TERMS_TEXT_MAX]) {
    struct compression compression = {.codec = (enum codec)terms[CODEC]};
    memcpy(&compression.ratio, &terms[RATIO], sizeof compression.ratio);
    char who[RANK_TEXT_MAX], how[COMPRESSION_TEXT_MAX];
    snprintf(text, TERMS_TEXT_MAX, "%s passed %zu x %s as %s, for the %s",
             watch_describe(group_watch(sync->group), (int)(terms[RANK] % sync->ranks), who),
             (size_t)terms[COUNT], gsync_dtype_name((gsync_dtype)terms[DTYPE]),
             compression_format(&compression, how), terms[DIVISOR] > 1 ? "mean" : "sum");
}

/* All ranks know by now that some differ, so they can afford a few more calls to find the first. */
static gsync_status report(const struct sync *sync, const uint64_t mine[FIELDS]) {
    uint64_t first[FIELDS], other[FIELDS];
    memcpy(first, mine, sizeof first);
    memcpy(other, mine, sizeof other);
    TRY(gsync_broadcast(sync->group, first, FIELDS, GSYNC_U64, 0));
    int32_t odd = memcmp(first, mine, RANK * sizeof *mine) != 0 ? sync->rank : sync->ranks - 1;
    TRY(gsync_allreduce(sync->group, &odd, &odd, 1, GSYNC_I32, GSYNC_MIN));
    TRY(gsync_broadcast(sync->group, other, FIELDS, GSYNC_U64, odd));

    char first_text[TERMS_TEXT_MAX], other_text[TERMS_TEXT_MAX];
    describe(sync, first, first_text);
    describe(sync, other, other_text);
    return watch_fail(
        group_watch(sync->group),
        FAIL_RANK(GSYNC_ERR_MISMATCH, odd, "compressed sync: %s, but %s", other_text, first_text));
}

/* The maximum of a field's complement is the complement of its minimum, so one call finds both. */
gsync_status agree_on_sync(const struct sync *sync) {
    uint64_t mine[FIELDS] = {[COUNT] = sync->source->count,
                             [DTYPE] = sync->source->dtype,
                             [CODEC] = sync->codec,
                             [DIVISOR] = sync->divisor,
                             [RANK] = sync->rank};
    memcpy(&mine[RATIO], &sync->ratio, sizeof sync->ratio);
    uint64_t extremes[2][RANK];
    for (int field = 0; field < RANK; field++)
        extremes[0][field] = mine[field], extremes[1][field] = ~mine[field];
    TRY(gsync_allreduce(sync->group, extremes, extremes, 2 * RANK, GSYNC_U64, GSYNC_MAX));
    for (int field = 0; field < RANK; field++)
        if (extremes[0][field] != ~extremes[1][field]) return report(sync, mine);
    return GSYNC_OK;
}
