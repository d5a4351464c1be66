/* The membership state machine: the failure detector, the control overlay and the shrink consensus of one
 * member of a job. It holds no socket, clock, thread or lock. A driver feeds it the time, messages and
 * connection events, and it answers through struct machine_outputs. The product's driver is job_thread.c, and
 * the tests drive the same code from a seeded simulator.
 *
 * A driver's turn is machine_advance, then any number of inputs, then machine_tick or machine_settle. */
#ifndef MEMBERSHIP_MACHINE_MACHINE_H
#define MEMBERSHIP_MACHINE_MACHINE_H

#include "base/clock.h"
#include "membership/machine/message.h"

/* One connection of the overlay, which the driver allocates. It delivers messages in order, or ends. */
struct machine_connection {
    struct machine_connection *next;
    int member;
    uint32_t serial; /* the dialler's number for it */
    bool confirmed;  /* a message has arrived, so the other side holds this connection too */
    bool retired;    /* we have asked the other side to close it */
    bool ended;      /* the next machine_tick has it closed */
    int64_t opened;
    int64_t dialled_after; /* on machine->real_clock */
};

enum connection_end {
    END_CLOSED, /* the other side's kernel closed or reset it */
    END_LOST,   /* any other error, such as a timeout */
    END_GARBLED /* what arrived was no message */
};

/* An output may call the machine again, except to tick, or to add or remove a connection or a group. */
struct machine_outputs {
    void (*send)(void *driver, struct machine_connection *to, const struct control_message *message,
                 const char *text);
    /* Only machine_tick calls these two. After `close`, the machine no longer refers to the connection. */
    void (*dial)(void *driver, int member, uint32_t serial);
    void (*close)(void *driver, struct machine_connection *connection);
    /* The state of `member` has changed. If it is this member, then it is leaving or was expelled. */
    void (*verdict)(void *driver, int member);
    /* Hands over a message about a group, after the machine has applied it to the group's records. */
    void (*deliver)(void *driver, const struct control_message *message, const char *text);
};

enum round_counter { ANSWERED, EXPIRED, ROUND_COUNTERS };

/* What the machine knows about one member. Times are on machine->clock, unless they say otherwise. */
struct peer_liveness {
    enum peer_state state;
    bool unannounced;      /* we declared that state in a minority, and so tell nobody */
    bool local;            /* it is on this host; the driver sets this before machine_start */
    uint64_t newest, seen; /* of its floods: the highest number, and a bitmap of the 64 up to it */

    /* The detector's. */
    bool in_minority;
    uint64_t rounds[ROUND_COUNTERS];
    int64_t answered_at;
    int64_t doubted_until; /* it missed a round here, so a verdict on it may be under way until then */

    /* Whether and how we are connected to it. */
    bool finger, probed; /* the two reasons for which we want a connection */
    bool wants_us;
    bool awaited; /* it dials us at the start */
    bool was_connected, dial_failed;
    bool lost_older; /* a confirmed connection closed while a newer one was unconfirmed */
    int connections;
    uint32_t serial, confirmed_serial; /* the highest so far */
    int64_t dialled_at;
    int64_t refused; /* since when its listener has refused us; 0 if it has not */
    int64_t heard;   /* its last message, or when we began to want a connection */
    int detours;     /* its answers that have come through others since then */
    int64_t first_detour;

    /* From its heartbeats, on machine->real_clock. */
    bool has_offset;
    int samples;
    int64_t offset; /* what to add to our clock for an echo */
    int64_t lease_until, round_trip_ns;
};

enum { ROUNDS_KEPT = 32 };

struct detector_rounds {
    uint64_t latest, ended; /* the timers of the rounds up to `ended` have stopped */
    int64_t began[ROUNDS_KEPT];
    bool open;    /* some live member has not answered the latest round */
    bool changed; /* something that the detector looks at */
    bool any_unsent;
    uint64_t (*unsent)[ROUND_COUNTERS]; /* by block: the members whose counters have risen */
    int64_t gossip_at;
};

/* What this member has heard from one rank of a group. */
struct rank_record {
    bool left;
    int views;               /* how many of our own views have held it; views only shrink */
    uint64_t finished;       /* its last collective, if it has left */
    uint64_t vote, decision; /* in the shrink consensus; 0 if none */
};

enum shrink_state {
    SHRINK_IDLE,
    SHRINK_VOTING,
    SHRINK_DECIDED,  /* on a view that holds this rank */
    SHRINK_MOVED,    /* the ranks move to a new job */
    SHRINK_LEFT_OUT, /* the others have decided on a view without this rank */
    SHRINK_EXPELLED,
    SHRINK_NO_QUORUM, /* `culprit` is the lowest suspected rank */
    SHRINK_TIMED_OUT  /* `culprit` has not voted as this rank has */
};

struct shrink_consensus {
    enum shrink_state state;
    int culprit, present, suspected;
    int count;       /* of our views so far */
    uint64_t *votes; /* their hashes */
    int64_t deadline, resend_at;
};

/* A group of members. The driver allocates it and its arrays, with the records zeroed. `shrink.votes` has
 * room for one hash for each rank. */
struct machine_group {
    struct machine_group *next;
    uint64_t id;
    int rank, size;
    const int *members; /* by rank */
    const int *ranks;   /* by member; NO_RANK for those outside */
    struct rank_record *records;
    struct shrink_consensus shrink;
};

struct logged_flood {
    struct control_message message;
    char *text;
    int64_t at;
};

enum { HEARTBEATS_PER_LIMIT = 25 };

struct machine {
    int self, size;
    int64_t silence_ns, heartbeat_ns;
    const struct machine_outputs *outputs;
    void *driver;

    int64_t clock;          /* excludes the time in which this member was stopped */
    int64_t real_clock;     /* includes it */
    int64_t distrust_until; /* after a long stop, a missing Unix socket proves nothing until then */
    int64_t repair_at;      /* when to choose neighbours again; 0 if none can be missing */
    int64_t check_at, heartbeat_at;
    int64_t round_trip_ns;     /* the longest in the job, by our estimate */
    int64_t job_round_trip_ns; /* the part of that estimate which we pass on */
    bool connected;            /* the connections that a job starts with have all been up */
    bool leaving;
    bool goes_on_elsewhere;   /* in another job */
    enum peer_state expelled; /* the state in which the others hold this member, if it is still running */

    struct detector_rounds rounds;
    struct peer_liveness *peers;
    struct machine_connection *connections;
    struct machine_group *groups;

    uint64_t floods;
    struct logged_flood *log; /* a ring of the latest floods about groups */
    size_t log_capacity, log_total;
};

/* Returns false if memory is short. The machine must be freed even then. */
bool machine_init(struct machine *machine, int self, int size, int64_t silence_ns,
                  const struct machine_outputs *outputs, void *driver);
void machine_free(struct machine *machine);

/* Begins to monitor the other members. All members use the same `heartbeat_ns`, of which at least
 * HEARTBEATS_PER_LIMIT fit into the silence limit of each. */
void machine_start(struct machine *machine, int64_t heartbeat_ns, int64_t now);

/* `now` is a positive time on a clock that never stands still. */
void machine_advance(struct machine *machine, int64_t now);

/* machine_settle acts on the inputs so far. machine_tick also runs the timers, dials and closes, and returns
 * how long the driver may wait for input before its next turn. */
void machine_settle(struct machine *machine);
int64_t machine_tick(struct machine *machine);

/* Tells the others that this member leaves on purpose, as PEER_LEFT or PEER_STAYED. They acknowledge that by
 * closing their connections, for which the driver waits until machine_linger has passed since the call. */
void machine_leave(struct machine *machine, enum peer_state state);
int64_t machine_linger(const struct machine *machine);

/* Returns how long news may take to cross the overlay, apart from outages. Other waits add this to limits
 * that suit a fast network. */
int64_t machine_latency(const struct machine *machine);

/* Returns how long after an outage begins its verdict may come. */
int64_t machine_verdict_limit(const struct machine *machine);

/* Connection events. The driver gives a dial up after machine_dial_limit, and need not report that. */
void machine_connected(struct machine *machine, struct machine_connection *connection, int member,
                       uint32_t serial);
void machine_dial_failed(struct machine *machine, int member, bool refused);
void machine_disconnected(struct machine *machine, struct machine_connection *connection,
                          enum connection_end end);
int64_t machine_dial_limit(const struct machine *machine);

/* A message must pass machine_accepts before machine_receive gets it. */
bool machine_accepts(const struct machine *machine, const struct control_message *message);
void machine_receive(struct machine *machine, struct machine_connection *from,
                     const struct control_message *message, const char *text);

/* These send a message about a group to all members, or to one, and fill in its origin. `text` may be NULL.
 */
void machine_flood(struct machine *machine, struct control_message message, const char *text);
void machine_send(struct machine *machine, int member, struct control_message message);

/* Declares `member` gone, unless it is already. This is the only place where a peer's state changes. */
void machine_declare(struct machine *machine, int member, enum peer_state state);

/* As with MPI's unexpected messages, a group that is added gets what was recently heard about it. Two groups
 * may have one id. */
void machine_add_group(struct machine *machine, struct machine_group *group);
void machine_remove_group(struct machine *machine, struct machine_group *group);

/* Tells the other ranks that this one has left the group, after the collective `finished`. machine_has_left
 * remembers that for recent groups. */
void machine_leave_group(struct machine *machine, struct machine_group *group, uint64_t finished);
bool machine_has_left(const struct machine *machine, uint64_t group);

/* Enters the shrink consensus, which has ended once group->shrink.state is no longer SHRINK_VOTING. After
 * SHRINK_DECIDED, machine_survivors writes the members of the new group and returns their count. Its id is
 * the decision in this rank's own record. */
void machine_shrink(struct machine *machine, struct machine_group *group, int64_t timeout_ns);
int machine_survivors(const struct machine_group *group, int *members);

/* Decides that the group moves to a new job, which all its ranks are known to have formed. */
void machine_move(struct machine *machine, struct machine_group *group);

/* Whether `rank` has left the group or has been declared gone, with or without proof. */
static inline bool machine_is_absent(const struct machine *machine, const struct machine_group *group,
                                     int rank) {
    return group->records[rank].left || machine->peers[group->members[rank]].state != PEER_ALIVE;
}

#endif
