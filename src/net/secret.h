/* The job's secret, and the keys that are derived from it. */
#ifndef NET_SECRET_H
#define NET_SECRET_H

#include <gradsync/core.h>

enum { KEY_BYTES = 32 };

/* What a connection must show. */
struct job_key {
    uint64_t tag; /* public: tells a rank of another job from one with the wrong secret */
    uint8_t bytes[KEY_BYTES];
};

enum secrecy { SECRET_MISSING, SECRET_WAIVED, SECRET_GIVEN };

/* The pass of the job `job_id`, from `secret` (may be NULL), GRADSYNC_SECRET or GRADSYNC_SECRET_FILE.
 * With no secret the key is one that anybody can compute. Call it before the others here. */
gsync_status secret_load(const char *secret, const char *job_id, struct job_key *key, enum secrecy *secrecy);

/* Only those who know both `base` and `token` can show the result. */
struct job_key secret_derive(const struct job_key *base, const uint8_t token[KEY_BYTES]);

void secret_random(void *bytes, size_t count);

/* A hash that is the same on every host. */
uint64_t secret_digest(const void *bytes, size_t count);

enum secret_file_rule {
    FILE_PRIVATE = 1, /* only this user may be able to read or write it */
    FILE_OPTIONAL = 2 /* if there is none, it has 0 bytes */
};

/* Reads a small file whole. Errors start with `setting`. */
gsync_status secret_read_file(const char *setting, const char *path, unsigned rules, void *data,
                              size_t capacity, size_t *bytes);

#endif
