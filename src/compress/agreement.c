#include "compress/agreement.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "compress/compression.h"
#include "group/agree.h"
#include "group/group.h"

enum { SYNC_TEXT_MAX = 256 };

struct sync_signature {
    uint64_t count, dtype, codec, divisor;
    double ratio;
};

static void describe(const struct sync *sync, int rank, const void *record, char text[SYNC_TEXT_MAX]) {
    struct sync_signature signature;
    memcpy(&signature, record, sizeof signature);
    struct compression compression = {.codec = (enum codec)signature.codec, .ratio = signature.ratio};
    char who[RANK_TEXT_MAX], how[COMPRESSION_TEXT_MAX];
    snprintf(text, SYNC_TEXT_MAX, "%s passed %zu x %s as %s, for the %s",
             health_describe(group_health(sync->group), rank, who), (size_t)signature.count,
             gsync_dtype_name((gsync_dtype)signature.dtype), compression_format(&compression, how),
             signature.divisor > 1 ? "mean" : "sum");
}

gsync_status agree_on_sync(const struct sync *sync) {
    struct sync_signature own = {sync->source->count, sync->source->dtype, sync->codec, sync->divisor,
                                 sync->ratio};
    struct disagreement found;
    TRY(agree_on_record(sync->group, &own, sizeof own, &found));
    if (found.rank == NO_RANK) return GSYNC_OK;
    char first[SYNC_TEXT_MAX], theirs[SYNC_TEXT_MAX];
    describe(sync, 0, found.first, first);
    describe(sync, found.rank, found.theirs, theirs);
    return health_fail(group_health(sync->group), FAIL_RANK(GSYNC_ERR_MISMATCH, found.rank,
                                                            "compressed sync: %s, but %s", theirs, first));
}
