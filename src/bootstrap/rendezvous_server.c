/* The chair waits for the guests, and checks that they belong to one job. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "bootstrap/rendezvous.h"
#include "net/acceptor.h"
#include "os/fd.h"

enum { SPARE_GUESTS = 256, CLAIM_BYTES_MAX = 4096, RUNS_SHOWN = 16 };

/* After an error, ranks that started at about the same time still get to hear it. */
static const int64_t LINGER_NS = NS_PER_S, CLAIM_LIMIT_NS = 10 * NS_PER_S;

struct guest {
    int fd, rank; /* NO_RANK until its claim is read */
};

struct reception {
    struct meeting *meeting;
    const struct claim *own;
    struct lobby lobby;
    struct guest *guests;
    struct pollfd *fds;
    int count, capacity;
    int seated, heard; /* ranks with a good claim, and with any; both count the chair */
    struct saved_error error;
    char refused[160]; /* the last rank that was turned away */
};

static bool is_guest(void *context, const struct connect_request *intent) {
    const struct reception *reception = context;
    return intent->purpose == PURPOSE_MEET && reception->count < reception->capacity;
}

static void greet(void *context, struct visit *visit) {
    struct reception *reception = context;
    enum outcome outcome = visit->handshake.outcome;
    if (outcome == OUTCOME_ADMITTED) {
        socket_keep_alive(visit->handshake.fd, reception->own->silence_ns);
        reception->guests[reception->count++] = (struct guest){visit->handshake.fd, NO_RANK};
        visit->handshake.fd = -1;
    } else if (outcome == OUTCOME_WRONG_SECRET || outcome == OUTCOME_OTHER_JOB) {
        char where[ADDRESS_TEXT_MAX];
        snprintf(reception->refused, sizeof reception->refused, "; a rank from %s was turned away for its %s",
                 address_format(&visit->address, where), outcome == OUTCOME_OTHER_JOB ? "job id" : "secret");
        log_line(LOG_INFO, "%s", reception->refused + 2);
    }
}

static const char *term_text(int term, int64_t value, char text[32]) {
    const struct setting *setting = bootstrap_term(term);
    if (setting->type == SETTING_FLAG) return value ? "on" : "off";
    if (setting->choices && value >= 0 && value <= setting->most) return setting->choices[value];
    snprintf(text, 32, "%" PRId64, value);
    return text;
}

static const char *version_text(uint32_t version, char text[32]) {
    snprintf(text, 32, "%u.%u.%u", version >> 16, version >> 8 & 0xff, version & 0xff);
    return text;
}

static gsync_status check_claim(const struct reception *reception, const struct claim *claim, size_t bytes) {
    const struct claim *own = reception->own;
    char who[RANK_TEXT_MAX], other[RANK_TEXT_MAX], theirs[32], ours[32];
    int rank = claim->rank;
    if (claim->version != own->version || bytes != sizeof *claim)
        return FAIL_RANK(GSYNC_ERR_MISMATCH, rank, "rank %d runs gradsync version %s, but rank %d runs %s",
                         rank, version_text(claim->version, theirs), own->rank,
                         version_text(own->version, ours));
    member_describe(&claim->card.member, rank, who);
    if (claim->size != own->size || rank < 0 || rank >= own->size)
        return FAIL_RANK(GSYNC_ERR_MISMATCH, rank, "%s has world size %d, but rank %d has %d", who,
                         claim->size, own->rank, own->size);
    const struct claim *seated = &reception->meeting->claims[rank];
    if (seated->size)
        return FAIL_RANK(GSYNC_ERR_MISMATCH, rank, "two processes claim rank %d: %s and %s", rank,
                         member_describe(&seated->card.member, rank, other), who);
    for (int term = 0; term < TERMS; term++)
        if (claim->terms[term] != own->terms[term])
            return FAIL_RANK(GSYNC_ERR_MISMATCH, rank, "%s has %s=%s, but rank %d has %s", who,
                             bootstrap_term(term)->name, term_text(term, claim->terms[term], theirs),
                             own->rank, term_text(term, own->terms[term], ours));
    return GSYNC_OK;
}

/* "ranks 2, 5-7". Returns the first. */
static int list_missing(const struct reception *reception, char *text, size_t capacity) {
    const struct claim *claims = reception->meeting->claims;
    int size = reception->own->size, first = NO_RANK, runs = 0;
    size_t length = (size_t)snprintf(text, capacity, size - reception->seated == 1 ? "rank" : "ranks");
    for (int rank = 0; rank < size; rank++) {
        if (claims[rank].size) continue;
        if (runs++ == RUNS_SHOWN) {
            snprintf(text + length, capacity - length, " and more");
            break;
        }
        int start = rank;
        while (rank + 1 < size && !claims[rank + 1].size) rank++;
        length +=
            (size_t)snprintf(text + length, capacity - length, "%s %d", first == NO_RANK ? "" : ",", start);
        if (rank > start)
            length +=
                (size_t)snprintf(text + length, capacity - length, rank > start + 1 ? "-%d" : ", %d", rank);
        if (first == NO_RANK) first = start;
    }
    return first;
}

/* `waited` is "timed out after 600 s", here or at a guest. */
static gsync_status fail_missing(const struct reception *reception, const char *waited) {
    const struct bootstrap_config *plan = reception->meeting->plan;
    char missing[32 + RUNS_SHOWN * 16];
    int first = list_missing(reception, missing, sizeof missing);
    bool shut_in = plan->way == WAY_ADDRESS && plan->secrecy == SECRET_MISSING && !plan->one_host;
    const char *cut = strstr(waited, " waiting");
    return FAIL_RANK(GSYNC_ERR_TIMEOUT, first, "%.*s waiting for %s to come: %d of %d have%s%s",
                     cut ? (int)(cut - waited) : (int)strlen(waited), waited, missing, reception->seated,
                     plan->size, reception->refused,
                     shut_in ? "; with no GRADSYNC_SECRET, only ranks of this host can" : "");
}

static gsync_status seat_guest(struct reception *reception, struct guest *guest, struct claim *claim,
                               size_t bytes) {
    reception->heard++;
    claim->card.member.name[sizeof claim->card.member.name - 1] = '\0';
    TRY(check_claim(reception, claim, bytes));
    guest->rank = claim->rank;
    reception->meeting->claims[claim->rank] = *claim;
    reception->seated++;
    return GSYNC_OK;
}

/* A seated guest speaks again only to give up. */
static gsync_status lose_guest(struct reception *reception, struct guest *guest, gsync_status reported) {
    struct claim *claim = &reception->meeting->claims[guest->rank];
    if (reported == GSYNC_ERR_TIMEOUT) return fail_missing(reception, gsync_last_error());
    fd_close(&guest->fd);
    if (reception->meeting->plan->may_rejoin) {
        claim->size = 0;
        reception->seated--, reception->heard--;
        return GSYNC_OK;
    }
    char who[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_PEER, guest->rank, "%s %s while it waited for the other ranks",
                     member_describe(&claim->card.member, guest->rank, who),
                     reported == GSYNC_OK ? "was lost" : "gave up");
}

static gsync_status hear_guest(struct reception *reception, struct guest *guest) {
    union {
        struct claim claim;
        char room[CLAIM_BYTES_MAX]; /* another version's may be longer */
    } message = {.room = ""};
    struct letter letter;
    struct deadline deadline = deadline_in(CLAIM_LIMIT_NS);
    gsync_status status = meeting_read(guest->fd, &letter, &message, sizeof message, &deadline);
    if (status == GSYNC_ERR_ABORTED) return status;
    if (guest->rank != NO_RANK)
        return lose_guest(reception, guest, status == GSYNC_OK ? letter.status : GSYNC_OK);
    if (status == GSYNC_OK && letter.status == GSYNC_OK)
        return seat_guest(reception, guest, &message.claim, letter.bytes);
    fd_close(&guest->fd); /* it reached us twice, by two addresses */
    return GSYNC_OK;
}

static gsync_status serve_once(struct reception *reception, struct deadline *deadline) {
    int count = reception->count;
    for (int i = 0; i < count; i++) reception->fds[i] = (struct pollfd){reception->guests[i].fd, POLLIN, 0};
    size_t polled = (size_t)count + lobby_list(&reception->lobby, reception->fds + count);
    TRY(deadline_poll(deadline, reception->fds, polled, NS_PER_S));
    lobby_serve(&reception->lobby, reception->fds + count);
    for (int i = count - 1; i >= 0; i--) {
        struct guest *guest = &reception->guests[i];
        gsync_status status = reception->fds[i].revents ? hear_guest(reception, guest) : GSYNC_OK;
        if (status != GSYNC_OK && reception->error.status == GSYNC_OK) error_save(status, &reception->error);
        if (guest->fd < 0) *guest = reception->guests[--reception->count];
    }
    errno = reception->lobby.starved;
    return errno ? FAIL_ERRNO("cannot accept all %d ranks", reception->own->size) : GSYNC_OK;
}

static gsync_status await_guests(struct reception *reception) {
    while (reception->seated < reception->own->size && reception->error.status == GSYNC_OK) {
        gsync_status status = serve_once(reception, &reception->meeting->deadline);
        TRY(status == GSYNC_ERR_TIMEOUT ? fail_missing(reception, gsync_last_error()) : status);
    }
    if (reception->error.status != GSYNC_ERR_MISMATCH) return error_restore(&reception->error);
    struct deadline linger = deadline_in(LINGER_NS);
    while (reception->heard < reception->own->size && serve_once(reception, &linger) == GSYNC_OK) continue;
    return error_restore(&reception->error);
}

/* All go into the meeting, or hear now why there is none. */
static void usher_guests(struct reception *reception, gsync_status status) {
    error_save(status, &reception->error);
    for (struct guest *guest = reception->guests; guest < reception->guests + reception->count; guest++) {
        if (status != GSYNC_OK && !deadline_cancelled(&reception->meeting->deadline))
            meeting_send_error(guest->fd, &reception->error);
        if (status == GSYNC_OK && guest->rank != NO_RANK) reception->meeting->fds[guest->rank] = guest->fd;
        else fd_close(&guest->fd);
    }
}

gsync_status meeting_receive(struct meeting *meeting, struct venue *venue, const struct claim *own) {
    struct reception reception = {meeting, own, .capacity = own->size + SPARE_GUESTS, .seated = 1,
                                  .heard = 1};
    meeting->pass = venue->pass;
    meeting->claims[own->rank] = *own;
    gsync_status status = lobby_open(&reception.lobby, &venue->pass, is_guest, greet, &reception);
    reception.lobby.listeners[0] = venue->listener;
    venue->listener = -1;
    reception.guests = malloc((size_t)reception.capacity * sizeof *reception.guests);
    reception.fds = malloc((size_t)(reception.capacity + LOBBY_POLLS_MAX) * sizeof *reception.fds);
    if (!reception.guests || !reception.fds) status = FAIL_MEMORY("the meeting");
    if (status == GSYNC_OK) status = await_guests(&reception);

    /* The port is free again before any guest can go on, and perhaps come to a second meeting there. */
    lobby_close(&reception.lobby);
    venue_close(venue);
    usher_guests(&reception, status);
    free(reception.guests);
    free(reception.fds);
    return status;
}
