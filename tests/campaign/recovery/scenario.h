/* One run of the recovery campaign, all of it drawn from its seed but the timing of the ranks themselves. */
#ifndef CAMPAIGN_RECOVERY_SCENARIO_H
#define CAMPAIGN_RECOVERY_SCENARIO_H

#include <gradsync.h>
#include <stdatomic.h>

/* Only the runs over a long link use the far host. Its frames pass through a process, and a busy machine that
 * holds up that process would add an outage of its own to the runs with a short silence limit. */
enum { NEAR_HOSTS = 3, FAR_HOST = NEAR_HOSTS, HOST_COUNT };

enum { RANKS_MAX = 6, STEPS_MAX = 1 << 16, REASON_MAX = 512 };

enum kind {
    SHORT_OUTAGE,   /* a host is cut off for less than the silence limit */
    HEALED_OUTAGE,  /* the same for about the limit, or longer */
    KILL_IN_OUTAGE, /* a rank is killed as such an outage begins */
    LONG_LINK,      /* a rank is killed, and the far host has a long round trip */
    KILL_IN_SHRINK, /* in these, a rank is killed, and then a second one in that call of the recovery */
    KILL_IN_MOVE,
    KILL_IN_CATCH_UP,
    KILL_IN_ADMIT,
    KINDS
};

extern const char *const KIND_NAMES[KINDS];

struct scenario {
    uint64_t seed;
    enum kind kind;
    int size, host_of[RANKS_MAX];
    int victim;        /* -1 for none */
    int second_victim; /* -1 for none; it may be the first one, after its restart */
    bool on_return;    /* the second kill is in the recovery that takes the first victim back */
    int64_t start_ns;  /* from when all ranks train until the first fault */
    int64_t fuse_ns;   /* from the start of its call until the second kill */
    int cut_host;      /* -1 for none */
    int64_t outage_ns, round_trip_ns;
    gsync_group_config config;
    gsync_reducer_config reducer;
};

/* Any KINDS seeds in a row have one run of each kind. */
struct scenario scenario_draw(uint64_t seed);

/* What the processes of one launch rank have to say, over all its restarts. */
struct rank_log {
    _Atomic uint64_t step;
    atomic_int size;             /* of the group in which it made that step */
    int starts, shrinks, losses; /* a loss: the job went on without it, though it was not killed */
    char last_error[REASON_MAX];
    bool finished;
    uint64_t final_digest;
};

/* The memory that the ranks of a run share with the campaign. */
struct logbook {
    struct scenario scenario;
    atomic_bool struck;    /* the first fault has come */
    atomic_bool restarted; /* the first victim runs again */
    atomic_bool enough;    /* the ranks may stop training */
    struct rank_log ranks[RANKS_MAX];
    _Atomic uint64_t history[STEPS_MAX]; /* a digest of the weights that each step started from, or 0 */
};

/* How a rank's process ends, unless it is killed. */
enum { EXIT_FINISHED = 0, EXIT_LOST = 3, EXIT_DIVERGED = 4, EXIT_BAD_STATUS = 5 };

/* trainer.c: the life of one process. */
_Noreturn void trainer_run(struct logbook *logbook, gsync_group_config config);

#endif
