/* What the parts of the simulator share. Sets of processes and of hosts are bit masks. */
#ifndef SIMULATOR_WORLD_H
#define SIMULATOR_WORLD_H

#include "base/error.h"
#include "membership/machine/machine.h"
#include "simulator.h"

enum { PROCESSES_MAX = 64, FAULTS_MAX = 24, JOBS_MAX = 4, VIEWS_MAX = 256 };

#define NEVER (INT64_MAX / 4)

static inline uint64_t bit(int index) { return UINT64_C(1) << index; }
static inline int count_of_set(uint64_t set) { return __builtin_popcountll(set); }

enum fault_kind {
    FAULT_CUT,   /* packets from the hosts `from` to the hosts `to` vanish, and back too unless `one_way` */
    FAULT_PAUSE, /* of the processes `from`, as are the next three */
    FAULT_KILL,
    FAULT_LEAVE,
    FAULT_ABORT, /* they fail their group, though nobody is lost */
    FAULT_JOIN   /* the processes `from` start, and the job moves to a new one that holds them too */
};

struct fault {
    enum fault_kind kind;
    int64_t start, end;
    uint64_t from, to;
    bool one_way;
    bool refuses; /* a firewall answers attempts to connect with an error */
};

struct schedule {
    int size, processes, hosts; /* the first `size` processes are there from the start */
    int host_of[PROCESSES_MAX];
    int64_t delay_ns[PROCESSES_MAX]; /* by host; a packet takes the delays of both its ends */
    int64_t longest_delay_ns, silence_ns, think_ns;
    double loss;
    int fault_count;
    struct fault faults[FAULTS_MAX];
    int64_t quiet_at; /* nothing changes after this */

    /* What must hold. */
    uint64_t must_go_on;
    bool nobody_lost;
    int64_t named_by; /* every running rank's group has failed by then */
};

/* A group that some rank has decided on. It opens once all its processes have entered it. */
struct view {
    const struct view *parent;
    uint64_t id, processes, entered;
    uint64_t failed_at; /* the processes that have received a report of its failure */
    int job;
};

struct group {
    struct machine_group base;
    struct view *view;
    struct node *node;
    int members[PROCESSES_MAX], ranks[PROCESSES_MAX];
    struct rank_record records[PROCESSES_MAX];
    uint64_t votes[PROCESSES_MAX];
};

/* One member of one job: a state machine and its sockets. A process has two while it moves. */
struct node {
    struct machine machine;
    struct world *world;
    struct process *process;
    int job;
    bool closed;
    int64_t wake_at;
    int64_t left_at; /* on the machine's clock */
    struct socket *sockets;
};

enum phase {
    PHASE_UNBORN,
    PHASE_JOINING,
    PHASE_WORKING,
    PHASE_FAILED,
    PHASE_SHRINKING,
    PHASE_ENDING,
    PHASE_ENDED
};

struct process {
    int id, host;
    enum phase phase;
    int64_t paused_until, acts_at;
    struct group *group, *candidate;
};

struct simulated_job {
    int size;
    bool formed;
    struct node *nodes[PROCESSES_MAX];
};

struct world;
typedef void event_handler(struct world *world, void *subject);

struct event {
    int64_t at;
    uint64_t order;
    event_handler *handle;
    void *subject;
    const struct process *needs; /* the event waits while this process is paused */
};

struct world {
    uint64_t random;
    int64_t now;
    FILE *trace;
    struct schedule schedule;
    struct simulation_result result;

    struct event *events; /* a binary heap */
    size_t event_count, event_capacity;
    uint64_t events_posted;
    struct block *blocks;

    struct process processes[PROCESSES_MAX];
    struct simulated_job jobs[JOBS_MAX];
    struct view views[VIEWS_MAX];
    int job_count, view_count;
    const struct view *newest; /* of those that have opened */
    struct segment *spare_segments;
};

/* world.c. Memory from world_allocate is zeroed, and lasts as long as the world. */
void *world_allocate(struct world *world, size_t bytes);
void world_post(struct world *world, int64_t at, event_handler *handle, void *subject,
                const struct process *needs);
int64_t world_between(struct world *world, int64_t low, int64_t high);
bool world_chance(struct world *world, double probability);
PRINTF_LIKE(2, 3) void world_trace(const struct world *world, const char *format, ...);
PRINTF_LIKE(2, 3) void world_violation(struct world *world, const char *format, ...);

/* schedule.c. A new job takes schedule_forming_ns to form, and its ranks then learn of that within
 * schedule_commit_ns. */
void schedule_generate(struct world *world);
void schedule_print(const struct world *world);
int64_t schedule_forming_ns(const struct schedule *schedule);
int64_t schedule_commit_ns(const struct schedule *schedule);

/* network.c. The first three are outputs of the machine. network_flush sends what a turn has queued. */
void network_send(void *node, struct machine_connection *to, const struct control_message *message,
                  const char *text);
void network_dial(void *driver, int member, uint32_t serial);
void network_close(void *node, struct machine_connection *connection);
void network_flush(struct node *node);
void network_close_all(struct node *node);
bool network_connects(const struct world *world, uint64_t processes);

/* ranks.c. The network calls ranks_wake before it gives a node's machine an input. */
void ranks_start(struct world *world);
void ranks_wake(struct node *node);
void ranks_apply_fault(struct world *world, void *subject);

/* properties.c */
void check_verdict(struct world *world, const struct node *node, int member);
void check_entry(struct world *world, struct view *view, const struct process *process);
void check_exit(struct world *world, const struct process *process);
void check_named(struct world *world, void *unused);
bool check_settled(struct world *world, bool overdue);
void check_connections(struct world *world);

static inline bool is_running(const struct process *process) {
    return process->phase != PHASE_UNBORN && process->phase != PHASE_ENDED;
}

#endif
