/* Finding out in what ranks differ, to say so in words. */
#ifndef GROUP_AGREE_H
#define GROUP_AGREE_H

#include "reducer/bucket_layout.h"

/* Calls as in gsync_optimizer_backend. */
struct channel {
    void *context;
    int rank, ranks;
    gsync_status (*gather)(void *context, const void *send, void *recv, size_t bytes_per_rank, int root);
    gsync_status (*broadcast)(void *context, void *buffer, size_t bytes, int root);
};

struct channel channel_of(gsync_group *group);

enum { CLAIM_TEXT_MAX = SHAPE_TEXT_MAX + 40 };

/* Writes this rank's claim number `index`, such as "bucket_bytes 1024". False past the last. */
typedef bool claim_writer(const void *context, size_t index, char text[CLAIM_TEXT_MAX]);

/* Of all claims. */
uint64_t claims_digest(claim_writer *write, const void *context);

/* Collective, and slow: for when digests differ. All ranks get the same GSYNC_ERR_MISMATCH, which shows the
 * first claim that differs from rank 0's. */
gsync_status claims_explain(const struct channel *channel, const char *subject, claim_writer *write,
                            const void *context);

/* The claims of a plan: each tensor's shape, and then their number. */
bool plan_claim(const void *plan, size_t index, char text[CLAIM_TEXT_MAX]);

#endif
