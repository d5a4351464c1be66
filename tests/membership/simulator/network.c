/* A model of TCP over links with delay, loss and cuts. A connection delivers in order. A packet that is lost
 * is sent again with exponential backoff, and holds up all that follows it. A socket that is closed sends
 * what it still holds and then its end, unless it is reset, in which case that data is lost. A packet for a
 * closed socket is answered with a reset.
 *
 * All cuts are known in advance, so the time at which a packet gets through is computed when it is sent. */
#include "world.h"

enum { SEGMENT_MESSAGES = 12, WINDOW_SEGMENTS = 10 };

static const int64_t LOCAL_DELAY_NS = 20 * NS_PER_US, LEAST_RTO_NS = 200 * NS_PER_MS, SYN_RTO_NS = NS_PER_S,
                     LONGEST_RTO_NS = 120 * NS_PER_S, HORIZON_NS = 1000 * NS_PER_S;

struct socket {
    struct machine_connection base;
    struct socket *next, *peer;
    struct node *node;
    bool open, closed, at_end;
    int64_t reset_at;                    /* what it had not transmitted by then is lost */
    int64_t last_arrival, stalled_until; /* of what it has sent */
    int64_t window_until;                /* the first timeout of a packet that got no acknowledgement */
    int window;
    struct segment *queued;

    /* These are the dialling side's. */
    uint32_t serial;
    int64_t gives_up_at;
};

struct segment {
    struct segment *next;
    struct socket *to;
    int64_t transmitted, answered;
    bool is_last;
    int count;
    struct control_message messages[SEGMENT_MESSAGES];
};

static int host_of(const struct socket *socket) { return socket->node->process->host; }

static const struct fault *find_cut(const struct world *world, int from, int to, int64_t at) {
    const struct schedule *schedule = &world->schedule;
    for (const struct fault *cut = schedule->faults; cut < schedule->faults + schedule->fault_count; cut++) {
        if (cut->kind != FAULT_CUT || at < cut->start || at >= cut->end || from == to) continue;
        if (cut->from & bit(from) && cut->to & bit(to)) return cut;
        if (!cut->one_way && cut->from & bit(to) && cut->to & bit(from)) return cut;
    }
    return NULL;
}

bool network_connects(const struct world *world, uint64_t processes) {
    uint64_t hosts = 0;
    for (int id = 0; id < world->schedule.processes; id++)
        if (processes & bit(id)) hosts |= bit(world->schedule.host_of[id]);
    for (int i = 0; i < world->schedule.fault_count; i++) {
        const struct fault *cut = &world->schedule.faults[i];
        bool active = cut->kind == FAULT_CUT && cut->start <= world->now && world->now < cut->end;
        if (active && cut->from & hosts && cut->to & hosts) return false;
    }
    return true;
}

static int64_t delay(struct world *world, int from, int to) {
    if (from == to) return LOCAL_DELAY_NS;
    int64_t ns = world->schedule.delay_ns[from] + world->schedule.delay_ns[to];
    return world_between(world, ns - ns / 8, ns);
}

static int64_t first_rto(const struct world *world, int from, int to) {
    return LEAST_RTO_NS + 2 * (world->schedule.delay_ns[from] + world->schedule.delay_ns[to]);
}

/* Returns when a packet that is first sent at `at` is sent successfully, and in `*answered` when a copy also
 * gets an answer back. */
static int64_t transmit(struct world *world, int from, int to, int64_t at, int64_t rto, int64_t *answered) {
    int64_t through = NEVER;
    for (; at < HORIZON_NS; at += rto, rto = min_ns(2 * rto, LONGEST_RTO_NS)) {
        if (find_cut(world, from, to, at) || (from != to && world_chance(world, world->schedule.loss)))
            continue;
        through = min_ns(through, at);
        if (!find_cut(world, to, from, at)) break;
    }
    *answered = at < HORIZON_NS ? at : NEVER;
    return through;
}

static void report_end(struct world *world, void *subject) {
    struct socket *socket = subject;
    (void)world;
    if (socket->closed || socket->at_end) return;
    socket->at_end = true;
    if (!socket->open) return;
    ranks_wake(socket->node);
    machine_disconnected(&socket->node->machine, &socket->base, END_CLOSED);
}

/* A reset does not overtake what was transmitted before it. */
static void send_reset(struct world *world, struct socket *from, int64_t at) {
    int here = host_of(from), there = host_of(from->peer);
    int64_t longest =
        here == there ? LOCAL_DELAY_NS : world->schedule.delay_ns[here] + world->schedule.delay_ns[there];
    from->reset_at = min_ns(from->reset_at, world->now);
    world_post(world, at + longest, report_end, from->peer, from->peer->node->process);
}

static void open_socket(struct socket *socket, uint32_t serial) {
    struct node *node = socket->node;
    socket->open = true;
    socket->next = node->sockets;
    node->sockets = socket;
    ranks_wake(node);
    machine_connected(&node->machine, &socket->base, socket->peer->node->machine.self, serial);
}

static void close_socket(struct socket *socket);

/* The accepting side's first segment carries the last message of the handshake. */
static void read_segment(struct world *world, struct socket *socket, const struct segment *segment) {
    if (!socket->open && !socket->closed) {
        if (socket->node->closed || world->now > socket->gives_up_at) close_socket(socket);
        else if (segment->count) open_socket(socket, socket->serial);
    }
    if (socket->closed && segment->count)
        send_reset(world, socket, segment->answered > world->now ? segment->answered : world->now);
    if (socket->closed || socket->at_end || !socket->open) return;
    ranks_wake(socket->node);
    for (int i = 0; i < segment->count; i++) {
        if (!machine_accepts(&socket->node->machine, &segment->messages[i]))
            world_violation(world, "a message of kind %d was malformed", segment->messages[i].kind);
        machine_receive(&socket->node->machine, &socket->base, &segment->messages[i], "");
    }
    if (segment->is_last) report_end(world, socket);
}

static void recycle(struct world *world, struct segment *segment) {
    segment->next = world->spare_segments;
    world->spare_segments = segment;
}

static void segment_arrives(struct world *world, void *subject) {
    struct segment *segment = subject;
    if (segment->transmitted <= segment->to->peer->reset_at) read_segment(world, segment->to, segment);
    recycle(world, segment);
}

/* While acknowledgements are missing, a window of new segments may still go out, until the first timeout. */
static void time_segment(struct world *world, struct socket *socket, struct segment *segment) {
    int from = host_of(socket), to = host_of(socket->peer);
    int64_t now = world->now, rto = first_rto(world, from, to);
    if (now < socket->window_until && socket->window-- > 0 && !find_cut(world, from, to, now)) {
        segment->transmitted = now;
        segment->answered = socket->stalled_until;
        return;
    }
    int64_t first = socket->stalled_until > now ? socket->stalled_until : now;
    segment->transmitted = transmit(world, from, to, first, rto, &segment->answered);
    socket->window_until = segment->transmitted == now && segment->answered > now ? now + rto : 0;
    socket->window = WINDOW_SEGMENTS;
    socket->stalled_until = segment->answered;
}

static void flush_socket(struct socket *socket) {
    struct world *world = socket->node->world;
    struct segment *segment = socket->queued;
    socket->queued = NULL;
    time_segment(world, socket, segment);
    int64_t arrival = segment->transmitted + delay(world, host_of(socket), host_of(socket->peer));
    if (arrival > socket->last_arrival) socket->last_arrival = arrival;
    if (socket->last_arrival >= NEVER) recycle(world, segment);
    else world_post(world, socket->last_arrival, segment_arrives, segment, socket->peer->node->process);
}

static struct segment *open_segment(struct socket *socket) {
    struct world *world = socket->node->world;
    if (socket->queued) return socket->queued;
    struct segment *segment = world->spare_segments;
    if (segment) world->spare_segments = segment->next;
    else segment = world_allocate(world, sizeof *segment);
    segment->to = socket->peer;
    segment->count = 0;
    segment->is_last = false;
    return socket->queued = segment;
}

void network_send(void *node, struct machine_connection *to, const struct control_message *message,
                  const char *text) {
    (void)node, (void)text;
    struct segment *segment = open_segment((struct socket *)to);
    segment->messages[segment->count++] = *message;
    if (segment->count == SEGMENT_MESSAGES) flush_socket((struct socket *)to);
}

void network_flush(struct node *node) {
    for (struct socket *socket = node->sockets; socket; socket = socket->next)
        if (socket->queued) flush_socket(socket);
}

/* The kernel resets a socket that is closed with unread input. */
static void close_socket(struct socket *socket) {
    struct world *world = socket->node->world;
    socket->closed = true;
    if (world_chance(world, 0.7)) {
        open_segment(socket)->is_last = true;
        flush_socket(socket);
    } else if (find_cut(world, host_of(socket), host_of(socket->peer), world->now)) {
        socket->reset_at = world->now;
    } else {
        send_reset(world, socket, world->now);
    }
}

/* What the driver had queued and not yet written is lost. */
void network_close(void *node, struct machine_connection *connection) {
    struct socket *socket = (struct socket *)connection, **entry = &((struct node *)node)->sockets;
    while (*entry != socket) entry = &(*entry)->next;
    *entry = socket->next;
    if (socket->queued) socket->queued->count = 0;
    close_socket(socket);
}

void network_close_all(struct node *node) {
    node->closed = true;
    while (node->sockets) network_close(node, &node->sockets->base);
}

/* The rest is a dial: TCP's handshake, and then the library's. Each step's subject is the dialling socket. */
static void send_step(struct world *world, struct socket *dialler, struct socket *from, event_handler *next) {
    int here = host_of(from), there = host_of(from->peer);
    int64_t answered, at = transmit(world, here, there, world->now, first_rto(world, here, there), &answered);
    world_post(world, at + delay(world, here, there), next, dialler, from->peer->node->process);
}

static void fail_dial(struct world *world, struct socket *dialler, bool refused) {
    if (dialler->node->closed || world->now > dialler->gives_up_at) return;
    ranks_wake(dialler->node);
    machine_dial_failed(&dialler->node->machine, dialler->peer->node->machine.self, refused);
}

static void refusal_arrives(struct world *world, void *dialler) { fail_dial(world, dialler, true); }
static void break_arrives(struct world *world, void *dialler) { fail_dial(world, dialler, false); }

static void hello_arrives(struct world *world, void *subject) {
    struct socket *dialler = subject;
    if (!dialler->peer->node->closed) open_socket(dialler->peer, dialler->serial);
    else send_step(world, dialler, dialler->peer, break_arrives);
}

static void challenge_arrives(struct world *world, void *subject) {
    struct socket *dialler = subject;
    if (!dialler->node->closed && world->now <= dialler->gives_up_at)
        send_step(world, dialler, dialler, hello_arrives);
}

static void connection_is_accepted(struct world *world, void *subject) {
    struct socket *dialler = subject;
    if (!dialler->peer->node->closed) send_step(world, dialler, dialler->peer, challenge_arrives);
    else send_step(world, dialler, dialler->peer, break_arrives);
}

static void syn_arrives(struct world *world, void *subject) {
    struct socket *dialler = subject;
    int64_t one_way = delay(world, host_of(dialler), host_of(dialler->peer));
    const struct node *listener = dialler->peer->node;
    if (listener->closed)
        world_post(world, world->now + one_way, refusal_arrives, dialler, dialler->node->process);
    else world_post(world, world->now + 2 * one_way, connection_is_accepted, dialler, listener->process);
}

void network_dial(void *driver, int member, uint32_t serial) {
    struct node *node = driver;
    struct world *world = node->world;
    struct node *listener = world->jobs[node->job].nodes[member];

    int from = node->process->host, to = listener->process->host;
    int64_t answered, limit = world->now + machine_dial_limit(&node->machine);

    const struct fault *cut = find_cut(world, from, to, world->now);
    bool refused = cut && cut->refuses;
    transmit(world, from, to, world->now, SYN_RTO_NS, &answered);
    if (answered > limit && !refused) return;

    struct socket *ends = world_allocate(world, 2 * sizeof *ends);
    ends[0] = (struct socket){
        .peer = &ends[1], .node = node, .reset_at = NEVER, .serial = serial, .gives_up_at = limit};
    ends[1] = (struct socket){.peer = &ends[0], .node = listener, .reset_at = NEVER};
    if (refused) world_post(world, world->now + LOCAL_DELAY_NS, refusal_arrives, ends, node->process);
    else world_post(world, answered + delay(world, from, to), syn_arrives, ends, NULL);
}
