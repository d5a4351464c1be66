/* One run of the campaign, all of it drawn from its seed but the timing of the ranks themselves. */
#ifndef CAMPAIGN_SCRIPT_H
#define CAMPAIGN_SCRIPT_H

#include <gradsync.h>
#include <stdatomic.h>
#include <sys/types.h>

enum { HOSTS = 3, RANKS_MOST = 5, TEXT_MAX = 512 };

enum way {
    WAY_SHM,     /* one host */
    WAY_TCP,     /* several hosts, and TCP even within each */
    WAY_MIXED,   /* several hosts, and shared memory within each */
    WAY_MPICH,   /* several hosts */
    WAY_OPENMPI, /* one host, over loopback TCP: its ranks cannot leave the namespace of their mpirun */
    WAYS
};

enum fault {
    FAULT_KILL,
    FAULT_STOP,  /* until the others have given the rank up */
    FAULT_PAUSE, /* a short stop */
    FAULT_CUT,
    FAULT_FLICKER, /* a short cut */
    FAULT_LOSS,
    FAULT_CORRUPT,
    FAULTS
};

extern const char *const WAY_NAMES[WAYS], *const FAULT_NAMES[FAULTS];

struct script {
    uint64_t seed;
    enum way way;
    enum fault fault;
    int size, victim; /* a fault of the network strikes the victim's host */
    int host_of[RANKS_MOST];
    bool early; /* the delay counts from the start of gsync_group_create, not from its end */
    int64_t delay_ns;
    int strength; /* the percentage lost, or the place of the damaged byte in a TCP segment */
    size_t largest_count;
    gsync_group_config config;
};

/* Any PAIRINGS seeds in a row meet each way with each fault that can strike it. */
enum { PAIRINGS = WAYS * FAULTS - (FAULTS - FAULT_CUT) };

struct script script_draw(uint64_t seed);

static inline bool uses_mpi(const struct script *script) { return script->way >= WAY_MPICH; }

static inline bool is_harmless(enum fault fault) {
    return fault == FAULT_PAUSE || fault == FAULT_FLICKER || fault == FAULT_LOSS;
}

enum stage { STAGE_UNBORN, STAGE_READY, STAGE_FORMED, STAGE_DONE };

/* What a rank has to say. */
struct report {
    _Atomic enum stage stage;
    pid_t pid;
    _Atomic uint64_t calls; /* that succeeded, and were right */
    bool formed;
    gsync_status status; /* of its first failure */
    int blamed;
    int64_t failed_at;
    char error[TEXT_MAX];
    int survivors;                /* in the group that it went on with; 0 if it did not */
    char later_error[TEXT_MAX];   /* why it did not */
    char violation[2 * TEXT_MAX]; /* a wrong result, or something that it did not release */
};

/* The memory that the ranks of a run share with the campaign. */
struct board {
    struct script script;
    pid_t keepers[HOSTS]; /* a process on each host */
    atomic_bool enough;   /* the ranks may stop calling */
    atomic_bool dismissed;
    struct report reports[RANKS_MOST];
};

#endif
