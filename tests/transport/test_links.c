/* One suite for every row of the transport table, between two real processes. Without arguments it runs every
 * row that needs no launcher. With a row's name, it is one rank of that row's suite, as tests/mpi starts it.
 */
#include "support/ranks.h"

#include <stdlib.h>

#include "base/deadline.h"
#include "group/state.h"
#include "transport/connections.h"

enum { PAYLOAD_MAX = 300000, PARTS_MAX = 6, SHORT_PAYLOAD = 100 };

static const struct call_signature CALL = {.number = 3, .count = 9, .kind = CALL_ALLREDUCE};

/* This rank's end of a link. The link belongs to a duplicate of `control`, on which nothing else runs. */
struct endpoint {
    const struct transport *row;
    gsync_group *control, *group;
    struct connection_table table;
    int rank, peer;
    uint64_t seed; /* the same on both ranks */
};

/* A frame that each rank cuts into parts in its own way. */
struct test_frame {
    struct frame_transfer transfer;
    struct iovec parts[PARTS_MAX];
    char expected[PAYLOAD_MAX], payload[PAYLOAD_MAX];
};

static void begin_frame(struct endpoint *end, enum direction direction, size_t bytes,
                        struct test_frame *frame) {
    for (size_t i = 0; i < bytes; i++) {
        frame->expected[i] = (char)random_next(&end->seed);
        frame->payload[i] = (char)(direction == OUTGOING ? frame->expected[i] : ~frame->expected[i]);
    }
    uint64_t own_seed = random_next(&end->seed) + end->rank;
    int count = 1;
    for (size_t at = 0, length; at < bytes; at += length) {
        length = count == PARTS_MAX - 1 ? bytes - at : 1 + random_below(&own_seed, bytes - at);
        frame->parts[count++] = (struct iovec){frame->payload + at, length};
    }
    connections_begin(&end->table, end->peer, direction, &CALL, frame->parts, count, &frame->transfer);
    frame->transfer.checksum = true; /* also on a transport that skips them */
    frame_begin(&frame->transfer);
}

static void wait_for_link(struct endpoint *end, const struct frame_transfer *transfer,
                          struct deadline *deadline) {
    if (!connections_idle(&end->table)) return;
    CHECK(!deadline_passed(deadline));
    connections_watch(&end->table, transfer);
    connections_sleep(&end->table);
}

/* Returns the first state that ends the frame. Once there is a link this calls frame_advance itself, because
 * connections_advance would fail the group on a damaged frame. */
static enum frame_state finish_frame(struct endpoint *end, struct frame_transfer *transfer) {
    for (struct deadline deadline = deadline_in(60 * NS_PER_S);;) {
        enum frame_state state;
        if (transfer->link) state = frame_advance(transfer);
        else CHECK_OK(connections_advance(&end->table, end->peer, transfer, &state));
        if (state == FRAME_WAITING) {
            wait_for_link(end, transfer, &deadline);
            continue;
        }
        connections_progressed(&end->table);
        CHECK(transfer->link->transport == end->row);
        if (state != FRAME_MOVING) return state;
    }
}

/* Flips a bit of the byte at `damage`, counted from the start of the header, if the frame is that long. */
static void pass_frame(struct endpoint *end, int sender, size_t bytes, size_t damage,
                       enum frame_state expected) {
    static struct test_frame frame;
    struct frame_transfer *transfer = &frame.transfer;
    begin_frame(end, sender == end->rank ? OUTGOING : INCOMING, bytes, &frame);
    if (sender == end->rank) {
        if (damage < sizeof transfer->header) ((char *)&transfer->header)[damage] ^= 0x10;
        else if (damage - sizeof transfer->header < bytes)
            frame.payload[damage - sizeof transfer->header] ^= 0x10;
        CHECK(finish_frame(end, transfer) == FRAME_DONE);
        return;
    }
    CHECK(finish_frame(end, transfer) == expected);
    if (expected == FRAME_DONE) CHECK(memcmp(frame.payload, frame.expected, bytes) == 0);
    if (transfer->next < transfer->count)
        finish_frame(end, transfer); /* the payload behind a damaged header */
}

static void frames_arrive_whole_however_each_side_cuts_them(struct endpoint *end) {
    for (int i = 0; i < 60; i++) {
        int sender = (int)random_below(&end->seed, 2);
        pass_frame(end, sender, random_below(&end->seed, PAYLOAD_MAX >> i % 19), SIZE_MAX, FRAME_DONE);
    }
}

static void any_damaged_byte_is_caught(struct endpoint *end) {
    for (size_t damage = 0; damage < sizeof(struct frame_header) + SHORT_PAYLOAD; damage++)
        pass_frame(end, (int)random_below(&end->seed, 2), SHORT_PAYLOAD, damage, FRAME_CORRUPT);
}

/* Only a link with a descriptor can tell that its other end has closed. The kernel accepts some bytes before
 * it has heard of that, so the sender keeps sending. Rank 1 closes its table here. */
static void a_closed_connection_breaks_a_transfer_without_a_signal(struct endpoint *end) {
    static struct test_frame frame;
    if (end->rank == 1) connections_destroy(&end->table);
    CHECK_OK(gsync_barrier(end->control));
    if (end->rank == 1 || !end->row->descriptor) return;
    begin_frame(end, INCOMING, 0, &frame);
    CHECK(finish_frame(end, &frame.transfer) == FRAME_BROKEN);
    enum frame_state state = FRAME_DONE;
    while (state == FRAME_DONE) {
        begin_frame(end, OUTGOING, 0, &frame);
        state = finish_frame(end, &frame.transfer);
    }
    CHECK(state == FRAME_BROKEN);
}

static void run_suite(gsync_group *control, const struct transport *row, enum transport_channel channel,
                      int connections) {
    struct endpoint end = {row, control, .rank = gsync_rank(control), .peer = !gsync_rank(control),
                           .seed = channel + connections};
    gsync_group_config config = {sizeof config, .transport = row->id, .connections = connections};
    CHECK_OK(gsync_group_duplicate(control, &config, &end.group));
    const struct transport_context *context = &end.group->comm.base;
    CHECK(context->size == 2 && row->can_reach(context, end.peer));
    CHECK(transport_select(context, end.peer) == row);
    CHECK_OK(connections_create(context, channel, &end.table));
    frames_arrive_whole_however_each_side_cuts_them(&end);
    any_damaged_byte_is_caught(&end);
    CHECK_OK(gsync_barrier(control));
    a_closed_connection_breaks_a_transfer_without_a_signal(&end);
    if (end.rank == 0) connections_destroy(&end.table);
    CHECK_OK(gsync_barrier(control));
    gsync_group_destroy(end.group);
}

static void run_row(struct rank *self) {
    for (int connections = 1; connections <= 3; connections += 2) {
        run_suite(self->group, self->context, CHANNEL_COLLECTIVES, connections);
        run_suite(self->group, self->context, CHANNEL_MESSAGES, connections);
    }
}

static const struct transport *row_named(const char *name) {
    const struct transport *const *row = TRANSPORT_TABLE;
    while (*row && strcmp((*row)->name, name) != 0) row++;
    return *row;
}

/* A new row runs here unasked. Only MPI's is left to tests/mpi, which has mpirun. */
TEST(every_transport_connects_moves_and_waits) {
    for (const struct transport *const *row = TRANSPORT_TABLE; *row; row++)
        if (*row != &MPI_TRANSPORT) run_ranks((struct ranks){.size = 2, .context = (void *)*row}, run_row);
}

TEST(the_table_has_one_row_for_each_transport_that_a_user_can_name) {
    int rows = 0;
    for (; TRANSPORT_TABLE[rows]; rows++) {
        const struct transport *row = row_named(gsync_transport_name(rows + 1));
        assert_true(row && (int)row->id == rows + 1 && rows + 1 < TRANSPORT_IDS_MAX);
    }
    assert_string_equal(gsync_transport_name(rows + 1), gsync_transport_name(-1));
}

int main(int argc, char **argv) {
    if (argc == 2) {
        struct rank self = {.context = (void *)row_named(argv[1])};
        CHECK(self.context);
        CHECK_OK(gsync_group_create(NULL, &self.group));
        run_row(&self);
        gsync_group_destroy(self.group);
        return 0;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_transport_connects_moves_and_waits),
        cmocka_unit_test(the_table_has_one_row_for_each_transport_that_a_user_can_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
