/* Runs a function on several real ranks, and fails the cmocka test if any of them fails. */
#ifndef SUPPORT_RANKS_H
#define SUPPORT_RANKS_H

#include "support/test.h"

struct rank {
    int rank, size;
    gsync_group *group;        /* destroyed afterwards; set it to NULL or to another if you replace it */
    gsync_group_config config; /* with this rank's identity and the rendezvous address filled in */
    void *context;
    void *shared; /* RANKS_SHARED_BYTES of zeroes that all ranks, and the test afterwards, see */
};

enum { RANKS_SHARED_BYTES = 1 << 20 };

struct ranks {
    int size;
    bool threads;              /* threads of one child process, rather than a process each */
    bool no_group;             /* the body creates the group itself */
    uint64_t killed;           /* bit r: rank r is expected to die of a signal */
    gsync_group_config config; /* size and identity are filled in; the timeout defaults to a minute */
    void *context;
};

/* Returns the shared bytes, valid until the next run. Ranks still running after two minutes are killed. */
void *run_ranks(struct ranks ranks, void (*body)(struct rank *self));

/* A barrier that does not use the group, for tests that go on to fail it. It uses the end of `shared`. */
void meet_outside(struct rank *self);

/* A loopback port that nothing listens on, below those that the library derives or the kernel hands out.
 * Until the next call, only a socket with SO_REUSEADDR can have it. */
int free_port(void);

/* cmocka's assertions cannot leave a rank; these print the place and end the rank's process. */
_Noreturn void rank_failed(const char *file, int line, const char *what, const char *detail);
void rank_expect_error(const char *file, int line, const char *what, gsync_status got, gsync_status wanted,
                       const char *words);

#define CHECK(condition) \
    ((condition) ? (void)0 : rank_failed(__FILE__, __LINE__, #condition, gsync_last_error()))
#define CHECK_OK(call) \
    ((call) == GSYNC_OK ? (void)0 : rank_failed(__FILE__, __LINE__, #call, gsync_last_error()))
#define CHECK_ERROR(call, status, words) rank_expect_error(__FILE__, __LINE__, #call, call, status, words)

#endif
