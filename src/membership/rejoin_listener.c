#include "membership/rejoin_listener.h"

#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "net/acceptor.h"
#include "net/stream.h"
#include "os/fd.h"

/* Both sides may get through at once. The survivor keeps one connection, so the rank must keep them all. */
enum { RETURNING_SLOTS = 4 };

static const int64_t KNOCK_INTERVAL_NS = 100 * NS_PER_MS, KNOCK_LIMIT_NS = 500 * NS_PER_MS,
                     LOOKUP_INTERVAL_NS = 2 * NS_PER_S;

struct door {
    const struct bootstrap_config *plan;
    const struct address *homes;   /* of a survivor */
    _Atomic gsync_status *invited; /* of a restarted rank */
    pthread_t thread;
    bool running;

    pthread_mutex_t lock;
    bool closing;
    struct lobby lobby;
    uint8_t *lacking; /* by seat */
    int slots, *fds;  /* a survivor's are by seat */
    int *lent;        /* by slot; see door_lend */
    int written;      /* the slot that holds the invitation */
    int next_seat;    /* with more seats than dials, they take turns */
    struct addresses master;
    struct lookup lookup;
    struct pollfd *polled;
};

static bool is_expected(void *context, const struct connect_request *intent) {
    const struct door *door = context;
    if (intent->group != bootstrap_launch_id(door->plan) || intent->to != door->plan->launch_rank)
        return false;
    if (door->invited) return intent->purpose == PURPOSE_KNOCK;
    return intent->purpose == PURPOSE_RETURN && intent->from >= 0 && intent->from < door->slots &&
           door->lacking[intent->from];
}

static void keep_connection(void *context, struct visit *visit) {
    struct door *door = context;
    struct handshake *handshake = &visit->handshake;
    if (handshake->outcome != OUTCOME_ADMITTED) return;
    /* With no secret anybody can show the key, and would be handed the trainer's state. */
    if (door->plan->secrecy == SECRET_MISSING && !socket_peer_is_own(handshake->fd)) return;
    int slot = door->invited        ? 0
               : handshake->dialled ? handshake->hello.intent.to
                                    : handshake->hello.intent.from;
    while (door->invited && slot < door->slots - 1 && door->fds[slot] >= 0) slot++;
    if (door->fds[slot] >= 0) return;
    door->fds[slot] = handshake->fd;
    handshake->fd = -1;
}

/* With no secret to prove, a door is neither opened nor looked for off loopback. */
static bool stays_on_host(const struct bootstrap_config *plan) {
    return plan->one_host || plan->secrecy == SECRET_MISSING;
}

static void knock(struct door *door, struct address address, int launch_rank) {
    const struct bootstrap_config *plan = door->plan;
    if (address_is_loopback(&address) || stays_on_host(plan)) address = address_loopback(FAMILY_IPV4, 0);
    struct connect_request intent = {door->invited ? PURPOSE_RETURN : PURPOSE_KNOCK, plan->launch_rank,
                                     launch_rank, .group = bootstrap_launch_id(plan)};
    for (int choice = 0; choice < PORT_CHOICES; choice++) {
        address = address_with_port(address, bootstrap_derived_port(plan, launch_rank, choice));
        lobby_dial(&door->lobby, &address, intent);
    }
}

static bool seeks_master(const struct door *door) {
    return *door->plan->master && door->plan->launch_rank != 0 && door->fds[0] < 0 &&
           (door->invited || door->lacking[0]);
}

static void knock_everywhere(struct door *door) {
    lobby_hang_up(&door->lobby, NULL, KNOCK_LIMIT_NS);
    for (int i = 0; seeks_master(door) && i < door->master.count; i++) knock(door, door->master.at[i], 0);
    for (int i = 0; door->homes && i < door->slots && door->lobby.dials + PORT_CHOICES <= LOBBY_DIALS_MAX;
         i++) {
        int launch_rank = door->next_seat = (door->next_seat + 1) % door->slots;
        if (door->lacking[launch_rank] && door->fds[launch_rank] < 0)
            knock(door, door->homes[launch_rank], launch_rank);
    }
}

static void look_up_master(struct door *door) {
    struct addresses found;
    pthread_mutex_unlock(&door->lock);
    gsync_status status =
        lookup_try(&door->lookup, stays_on_host(door->plan) ? "localhost" : door->plan->master, 0, &found);
    pthread_mutex_lock(&door->lock);
    if (status == GSYNC_OK) door->master = found;
}

static void check_connection(struct door *door, int slot) {
    char first;
    ssize_t got = stream_peek(door->fds[slot], &first, 1);
    if (got > 0 && door->invited) {
        door->written = slot;
        door->closing = true;
        atomic_store(door->invited, GSYNC_ERR_ABORTED);
    } else if (got >= 0 || !stream_would_block()) {
        fd_close(&door->fds[slot]);
    }
}

/* Connections are looked at rather than polled, since another thread may take one at any time. */
static void *keep_door(void *argument) {
    struct door *door = argument;
    struct timespec slice = clock_timespec(CHECK_INTERVAL_NS / 2);
    pthread_mutex_lock(&door->lock);
    for (int64_t next_knock = 0, next_lookup = 0; !door->closing;) {
        int64_t now = clock_ns();
        if ((now >= next_lookup || door->lookup.query) && seeks_master(door))
            look_up_master(door), next_lookup = now + LOOKUP_INTERVAL_NS;
        if (now >= next_knock) knock_everywhere(door), next_knock = now + KNOCK_INTERVAL_NS;
        size_t count = lobby_list(&door->lobby, door->polled);
        pthread_mutex_unlock(&door->lock);
        ppoll(door->polled, count, &slice, NULL);
        pthread_mutex_lock(&door->lock);
        lobby_serve(&door->lobby, door->polled);
        for (int slot = 0; slot < door->slots; slot++)
            if (door->fds[slot] >= 0) check_connection(door, slot);
    }
    pthread_mutex_unlock(&door->lock);
    return NULL;
}

/* If every choice is taken the rank can still knock, and a job that is only starting needs no door. */
static void listen_at_door(struct door *door) {
    const struct bootstrap_config *plan = door->plan;
    for (int choice = 0; choice < PORT_CHOICES && door->lobby.listeners[0] < 0; choice++) {
        int port = bootstrap_derived_port(plan, plan->launch_rank, choice);
        struct address address =
            stays_on_host(plan) ? address_loopback(FAMILY_IPV4, port) : address_any(port);
        door->lobby.listeners[0] = socket_listen(&address);
    }
}

static gsync_status start(struct door *door) {
    TRY(lobby_open(&door->lobby, &door->plan->pass, is_expected, keep_connection, door));
    door->fds = malloc((size_t)door->slots * sizeof *door->fds);
    for (int slot = 0; door->fds && slot < door->slots; slot++) door->fds[slot] = -1;
    door->lent = malloc((size_t)door->slots * sizeof *door->lent);
    for (int slot = 0; door->lent && slot < door->slots; slot++) door->lent[slot] = -1;
    door->lacking = calloc((size_t)door->slots, 1);
    door->polled = malloc(LOBBY_POLLS_MAX * sizeof *door->polled);
    if (!door->fds || !door->lent || !door->lacking || !door->polled) return FAIL_MEMORY("rejoining");
    if (door->invited || door->plan->launch_rank == 0) listen_at_door(door);
    TRY(thread_start("gsync-door", keep_door, door, &door->thread));
    door->running = true;
    return GSYNC_OK;
}

static gsync_status open_door(struct door wanted, struct door **door) {
    struct door *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("rejoining");
    *made = wanted;
    pthread_mutex_init(&made->lock, NULL);
    gsync_status status = start(made);
    if (status == GSYNC_OK) *door = made;
    else door_close(made);
    return status;
}

gsync_status door_open_returning(const struct bootstrap_config *plan, _Atomic gsync_status *invited,
                                 struct door **door) {
    return open_door((struct door){plan, .invited = invited, .slots = RETURNING_SLOTS}, door);
}

gsync_status door_open_surviving(const struct bootstrap_config *plan, const struct address *homes,
                                 struct door **door) {
    return open_door((struct door){plan, homes, .slots = plan->launch_size}, door);
}

void door_close(struct door *door) {
    if (!door) return;
    pthread_mutex_lock(&door->lock);
    door->closing = true;
    pthread_mutex_unlock(&door->lock);
    if (door->running) pthread_join(door->thread, NULL);
    lookup_close(&door->lookup);
    lobby_close(&door->lobby);
    for (int slot = 0; door->fds && slot < door->slots; slot++) fd_close(&door->fds[slot]);
    for (int slot = 0; door->lent && slot < door->slots; slot++) fd_close(&door->lent[slot]);
    pthread_mutex_destroy(&door->lock);
    free(door->polled);
    free(door->lacking);
    free(door->lent);
    free(door->fds);
    free(door);
}

bool door_find(struct door *door, uint8_t *launch_size) {
    bool any = false;
    pthread_mutex_lock(&door->lock);
    memcpy(door->lacking, launch_size, (size_t)door->slots);
    for (int launch_rank = 0; launch_rank < door->slots; launch_rank++) {
        fd_close(&door->lent[launch_rank]);
        launch_size[launch_rank] = launch_size[launch_rank] && door->fds[launch_rank] >= 0;
        any |= launch_size[launch_rank];
    }
    pthread_mutex_unlock(&door->lock);
    return any;
}

int door_take(struct door *door, int launch_rank) {
    pthread_mutex_lock(&door->lock);
    int slot = door->invited ? door->written : launch_rank, fd = door->fds[slot];
    door->fds[slot] = -1;
    pthread_mutex_unlock(&door->lock);
    return fd;
}

int door_lend(struct door *door, int launch_rank) {
    return door->lent[launch_rank] = door_take(door, launch_rank);
}
