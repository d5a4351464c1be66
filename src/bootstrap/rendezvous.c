#include "bootstrap/rendezvous.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net/stream.h"
#include "os/fd.h"

/* How long a guest that gives up waits to hear the chair's account, which names the ranks at fault. */
static const int64_t ACCOUNT_NS = NS_PER_S;

gsync_status meeting_send(int fd, const void *data, size_t bytes, struct deadline *deadline) {
    TRY(stream_write(fd, &(struct letter){GSYNC_OK, NO_RANK, bytes}, sizeof(struct letter), deadline));
    return stream_write(fd, data, bytes, deadline);
}

/* One try, which cannot block: whoever misses it still sees the connection close. */
void meeting_send_error(int fd, const struct saved_error *error) {
    struct {
        struct letter letter;
        char text[ERROR_TEXT_MAX];
    } message = {{(int32_t)error->status, error->rank, strlen(error->text)}, ""};
    memcpy(message.text, error->text, message.letter.bytes);
    if (fd >= 0) stream_send(fd, &message, sizeof message.letter + message.letter.bytes);
}

gsync_status meeting_read(int fd, struct letter *letter, void *data, size_t capacity,
                          struct deadline *deadline) {
    TRY(stream_read(fd, letter, sizeof *letter, deadline));
    bool is_error = letter->status != GSYNC_OK;
    if (letter->bytes > (is_error ? ERROR_TEXT_MAX - 1 : capacity))
        return FAIL(GSYNC_ERR_CORRUPT, "a message is too long");
    if (!is_error) return stream_read(fd, data, letter->bytes, deadline);
    char text[ERROR_TEXT_MAX];
    TRY(stream_read(fd, text, letter->bytes, deadline));
    error_set(letter->rank, "%.*s", (int)letter->bytes, text);
    return GSYNC_OK;
}

static const char *describe(const struct meeting *meeting, int rank, char text[RANK_TEXT_MAX]) {
    if (is_chair(meeting->plan)) return member_describe(&meeting->claims[rank].card.member, rank, text);
    snprintf(text, RANK_TEXT_MAX, "rank %d", rank);
    return text;
}

static gsync_status blame(struct meeting *meeting, int rank, gsync_status status) {
    if (status == GSYNC_OK || status == GSYNC_ERR_ABORTED) return status;
    char who[RANK_TEXT_MAX];
    describe(meeting, rank, who);
    if (status == GSYNC_ERR_TIMEOUT)
        return FAIL_RANK(status, rank, "%s waiting for %s", gsync_last_error(), who);
    meeting->adjourned = status == GSYNC_ERR_PEER && !is_chair(meeting->plan);
    return FAIL_RANK(status, rank, "%s was lost while the ranks met: %s", who, gsync_last_error());
}

/* An error that blames nobody is its sender's own. */
static gsync_status attribute(const struct meeting *meeting, int sender, const struct letter *letter) {
    char who[RANK_TEXT_MAX];
    if (letter->rank != NO_RANK) return (gsync_status)letter->status;
    return FAIL_RANK((gsync_status)letter->status, sender, "%s: %s", describe(meeting, sender, who),
                     gsync_last_error());
}

static gsync_status read_from(struct meeting *meeting, int rank, void *data, size_t bytes) {
    struct letter letter;
    TRY(blame(meeting, rank, meeting_read(meeting->fds[rank], &letter, data, bytes, &meeting->deadline)));
    if (letter.status == GSYNC_OK)
        return letter.bytes == bytes
                   ? GSYNC_OK
                   : blame(meeting, rank, FAIL(GSYNC_ERR_CORRUPT, "a message is too short"));
    meeting->told = !is_chair(meeting->plan);
    return attribute(meeting, rank, &letter);
}

static gsync_status send_to(struct meeting *meeting, int rank, const void *data, size_t bytes) {
    return blame(meeting, rank, meeting_send(meeting->fds[rank], data, bytes, &meeting->deadline));
}

gsync_status meeting_open(const struct bootstrap_config *plan, const _Atomic gsync_status *cancel,
                          struct meeting *meeting) {
    *meeting = (struct meeting){.plan = plan, .deadline = deadline_in(plan->timeout_ns)};
    meeting->deadline.cancel = cancel;
    meeting->fds = malloc((size_t)plan->size * sizeof *meeting->fds);
    for (int rank = 0; meeting->fds && rank < plan->size; rank++) meeting->fds[rank] = -1;
    if (is_chair(meeting->plan)) meeting->claims = calloc((size_t)plan->size, sizeof *meeting->claims);
    return meeting->fds && (meeting->claims || !is_chair(meeting->plan)) ? GSYNC_OK
                                                                         : FAIL_MEMORY("the meeting");
}

static void report_to_chair(struct meeting *meeting, struct saved_error *error) {
    int fd = meeting->fds[meeting->plan->chair];
    if (fd < 0) return;
    meeting_send_error(fd, error);
    struct deadline deadline = deadline_in(ACCOUNT_NS);
    struct letter letter;
    if (error->status == GSYNC_ERR_ABORTED || meeting_read(fd, &letter, NULL, 0, &deadline) != GSYNC_OK)
        return;
    if (letter.status == GSYNC_OK) return;
    error_save(attribute(meeting, meeting->plan->chair, &letter), error);
    meeting->adjourned = false;
}

gsync_status meeting_close(struct meeting *meeting, gsync_status status) {
    struct saved_error error;
    error_save(status, &error);
    bool tell =
        status != GSYNC_OK && meeting->fds && !meeting->told && !deadline_cancelled(&meeting->deadline);
    if (tell && !is_chair(meeting->plan)) report_to_chair(meeting, &error);
    for (int rank = 0; meeting->fds && rank < meeting->plan->size; rank++) {
        if (tell && is_chair(meeting->plan)) meeting_send_error(meeting->fds[rank], &error);
        fd_close(&meeting->fds[rank]);
    }
    free(meeting->fds);
    free(meeting->claims);
    return error_restore(&error);
}

gsync_status meeting_attend(struct meeting *meeting, struct claim *own) {
    int chair = meeting->plan->chair;
    TRY(venue_reach(meeting->plan, &meeting->deadline, &meeting->fds[chair], &meeting->pass));
    socket_keep_alive(meeting->fds[chair], meeting->plan->silence_ns);
    struct address here = socket_local(meeting->fds[chair]), there = socket_peer(meeting->fds[chair]);
    own->near = address_is_loopback(&there) || address_same_ip(&here, &there);
    return send_to(meeting, chair, own, sizeof *own);
}

static gsync_status gather_in_any_order(struct meeting *meeting, struct pollfd *fds, size_t bytes,
                                        char *all) {
    int size = meeting->plan->size;
    for (int rank = 0; rank < size; rank++) fds[rank] = (struct pollfd){meeting->fds[rank], POLLIN, 0};
    for (int first = 0; first < size;) {
        if (fds[first].fd < 0) {
            first++;
            continue;
        }
        TRY(blame(meeting, first, deadline_poll(&meeting->deadline, fds, (size_t)size, NS_PER_S)));
        for (int rank = first; rank < size; rank++) {
            if (fds[rank].fd < 0 || !fds[rank].revents) continue;
            TRY(read_from(meeting, rank, bytes ? all + rank * bytes : NULL, bytes));
            fds[rank].fd = -1;
        }
    }
    return GSYNC_OK;
}

gsync_status meeting_gather(struct meeting *meeting, const void *own, size_t bytes, void *all) {
    if (!is_chair(meeting->plan)) return send_to(meeting, meeting->plan->chair, own, bytes);
    if (bytes) memcpy((char *)all + meeting->plan->rank * bytes, own, bytes);
    struct pollfd *fds = malloc((size_t)meeting->plan->size * sizeof *fds);
    gsync_status status = fds ? gather_in_any_order(meeting, fds, bytes, all) : FAIL_MEMORY("the meeting");
    free(fds);
    return status;
}

gsync_status meeting_check(struct meeting *meeting) {
    for (int rank = 0; rank < meeting->plan->size; rank++) {
        struct letter letter;
        int fd = meeting->fds[rank];
        if (fd >= 0 && stream_peek(fd, &letter, sizeof letter) == sizeof letter && letter.status != GSYNC_OK)
            return read_from(meeting, rank, NULL, 0);
    }
    return GSYNC_OK;
}

gsync_status meeting_share(struct meeting *meeting, void *data, size_t bytes) {
    if (!is_chair(meeting->plan)) return read_from(meeting, meeting->plan->chair, data, bytes);
    for (int rank = 0; rank < meeting->plan->size; rank++)
        if (rank != meeting->plan->rank) TRY(send_to(meeting, rank, data, bytes));
    return GSYNC_OK;
}
