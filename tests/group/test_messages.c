#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/ranks.h"

static void run_on_each_transport(int size, void (*body)(struct rank *self)) {
    run_ranks((struct ranks){.size = size, .threads = true}, body);
    run_ranks((struct ranks){.size = size,
                             .threads = true,
                             .config = {.transport = GSYNC_TRANSPORT_TCP, .checksum = true}},
              body);
}

enum { RANKS = 3, TAGS = 3, PER_TAG = 3, MESSAGES = RANKS * TAGS * PER_TAG };

static size_t length_of(int from, int to, int tag, int nth) {
    uint64_t seed = ((from * RANKS + to) * TAGS + tag) * PER_TAG + nth;
    return random_below(&seed, nth == 1 ? 100000 : 3);
}

static uint32_t element_of(int from, int tag, int nth, size_t i) {
    return (uint32_t)(i * 1000 + from * 100 + tag * 10 + nth);
}

/* Every rank sends to every rank, itself too, and receives the tags in the other order. */
static void exchange_with_all(struct rank *self) {
    uint32_t *out[MESSAGES], *in[MESSAGES];
    gsync_request *sends[MESSAGES], *receives[MESSAGES];
    for (int m = 0; m < MESSAGES; m++) {
        int peer = m % RANKS, tag = m / RANKS % TAGS, nth = m / (RANKS * TAGS);
        size_t sent = length_of(self->rank, peer, tag, nth),
               received = length_of(peer, self->rank, TAGS - 1 - tag, nth);
        out[m] = malloc((sent + 1) * sizeof(uint32_t));
        in[m] = malloc((received + 1) * sizeof(uint32_t));
        for (size_t i = 0; i < sent; i++) out[m][i] = element_of(self->rank, tag, nth, i);
        CHECK_OK(gsync_isend(self->group, out[m], sent, GSYNC_U32, peer, tag, &sends[m]));
        CHECK_OK(
            gsync_irecv(self->group, in[m], received, GSYNC_U32, peer, TAGS - 1 - tag, NULL, &receives[m]));
    }
    for (int m = 0; m < MESSAGES; m++) {
        int peer = m % RANKS, tag = TAGS - 1 - m / RANKS % TAGS, nth = m / (RANKS * TAGS);
        CHECK_OK(gsync_request_wait(sends[m]));
        CHECK_OK(gsync_request_wait(receives[m]));
        for (size_t i = 0, count = length_of(peer, self->rank, tag, nth); i < count; i++)
            CHECK(in[m][i] == element_of(peer, tag, nth, i));
        free(out[m]);
        free(in[m]);
    }
}

TEST(messages_match_by_tag_and_keep_their_order) { run_on_each_transport(RANKS, exchange_with_all); }

/* The senders leave as soon as they are done. */
static void receive_from_anybody(struct rank *self) {
    if (self->rank != 0) {
        CHECK_OK(gsync_send(self->group, &self->rank, 1, GSYNC_I32, 0, 9));
        return;
    }
    int seen = 0;
    for (int i = 1; i < self->size; i++) {
        int value, sender;
        CHECK_OK(gsync_recv(self->group, &value, 1, GSYNC_I32, GSYNC_ANY_SOURCE, 9, &sender));
        CHECK(value == sender);
        seen |= 1 << sender;
        clock_sleep(i * NS_PER_MS / 4); /* the sender closes its connection about now */
    }
    CHECK(seen == 0x1e);
}

TEST(a_receive_from_any_source_names_the_sender) {
    for (int i = 0; i < 5; i++) run_on_each_transport(5, receive_from_anybody);
}

enum { MANY = 3000, MANY_TAGS = 1000 };

/* Each tag has three messages, and one side has posted all its requests before the other begins. */
static void match_many(struct rank *self) {
    int values[MANY];
    gsync_request *requests[MANY];
    for (int first = 0; first < 2; first++) {
        if (self->rank != first) CHECK_OK(gsync_barrier(self->group));
        for (int i = 0; i < MANY; i++) {
            int tag = self->rank == 0 ? i % MANY_TAGS : MANY_TAGS - 1 - i % MANY_TAGS;
            values[i] = self->rank == 0 ? i : -1;
            if (self->rank == 0)
                CHECK_OK(gsync_isend(self->group, &values[i], 1, GSYNC_I32, 1, -tag, &requests[i]));
            else
                CHECK_OK(gsync_irecv(self->group, &values[i], 1, GSYNC_I32, i % 3 ? 0 : GSYNC_ANY_SOURCE,
                                     -tag, NULL, &requests[i]));
        }
        if (self->rank == first) CHECK_OK(gsync_barrier(self->group));
        for (int i = 0; i < MANY; i++) CHECK_OK(gsync_request_wait(requests[i]));
        for (int i = 0; self->rank == 1 && i < MANY; i++)
            CHECK(values[i] == i / MANY_TAGS * MANY_TAGS + MANY_TAGS - 1 - i % MANY_TAGS);
    }
}

TEST(thousands_of_open_messages_match_in_order_with_or_without_a_source) {
    run_on_each_transport(2, match_many);
}

static void pass_beside_a_pending_receive(struct rank *self) {
    int late = -1, value = 0, other = !self->rank;
    gsync_request *request;
    CHECK_OK(gsync_irecv(self->group, &late, 1, GSYNC_I32, other, 1, NULL, &request));
    for (int i = 0; i < 200; i++, value++) {
        if (i % 50 == 0) clock_sleep(NS_PER_MS); /* the group's thread takes over */
        if (i % 2 == self->rank) CHECK_OK(gsync_send(self->group, &value, 1, GSYNC_I32, other, 0));
        else CHECK_OK(gsync_recv(self->group, &value, 1, GSYNC_I32, other, 0, NULL));
        CHECK(value == i);
    }
    for (int sender = 0; sender < 2; sender++) {
        if (self->rank == sender) CHECK_OK(gsync_send(self->group, &value, 1, GSYNC_I32, other, 1));
        else
            while (!gsync_request_test(request)) clock_sleep(NS_PER_MS);
    }
    CHECK(gsync_request_wait(request) == GSYNC_OK && late == 200);
}

TEST(a_pending_receive_goes_on_by_itself_after_blocking_messages) {
    run_on_each_transport(2, pass_beside_a_pending_receive);
}

static void send_across_a_barrier(struct rank *self) {
    int value = self->rank + 5;
    gsync_request *request = NULL;
    if (self->rank == 0) CHECK_OK(gsync_isend(self->group, &value, 1, GSYNC_I32, 1, 0, &request));
    else CHECK_OK(gsync_recv(self->group, &value, 1, GSYNC_I32, 0, 0, NULL));
    CHECK_OK(gsync_barrier(self->group));
    if (request) CHECK_OK(gsync_request_wait(request));
    CHECK(value == 5);
}

TEST(a_message_proceeds_while_its_sender_is_in_a_collective) {
    run_on_each_transport(2, send_across_a_barrier);
}

static void disagree_on_the_count(struct rank *self) {
    float values[4] = {0};
    meet_outside(self);
    gsync_status status = self->rank == 0 ? gsync_send(self->group, values, 4, GSYNC_F32, 1, 7)
                                          : gsync_recv(self->group, values, 3, GSYNC_F32, 0, 7, NULL);
    CHECK_ERROR(status, GSYNC_ERR_MISMATCH, "sent 4 x f32");
    CHECK(strstr(gsync_last_error(), "expects 3 x f32"));
}

TEST(a_message_of_another_length_fails_both_sides) { run_on_each_transport(2, disagree_on_the_count); }

static void receive_into_larger_buffers(struct rank *self) {
    enum { CAPACITY = 100000 };
    static const size_t counts[] = {0, 3, CAPACITY - 1, CAPACITY};
    int *values = malloc(CAPACITY * sizeof *values);
    CHECK(values);
    for (size_t round = 0; round < sizeof counts / sizeof *counts; round++) {
        for (int i = 0; i < CAPACITY; i++) values[i] = self->rank == 0 ? i : -1;
        if (self->rank == 0) {
            CHECK_OK(gsync_send(self->group, values, counts[round], GSYNC_I32, 1, 7));
            continue;
        }
        gsync_request *request = NULL;
        int sender = -1, source = round % 2 ? GSYNC_ANY_SOURCE : 0;
        size_t count = SIZE_MAX;
        CHECK_OK(gsync_irecv_up_to(self->group, values, CAPACITY, GSYNC_I32, source, 7, &sender, &count,
                                   &request));
        CHECK_OK(gsync_request_wait(request));
        CHECK(sender == 0 && count == counts[round]);
        for (int i = 0; i < CAPACITY; i++) CHECK(values[i] == ((size_t)i < count ? i : -1));
    }
    free(values);
}

TEST(a_shorter_message_fills_the_start_of_a_buffer_that_allows_it) {
    run_on_each_transport(2, receive_into_larger_buffers);
}

/* Rank 0 sends 4 x f32, and rank 1 receives as it is told. */
static void expect_mismatch(struct rank *self, size_t count, gsync_dtype dtype, bool up_to,
                            const char *text) {
    float values[8] = {0};
    gsync_request *request = NULL;
    meet_outside(self);
    if (self->rank == 0) CHECK_OK(gsync_isend(self->group, values, 4, GSYNC_F32, 1, 7, &request));
    else if (up_to)
        CHECK_OK(gsync_irecv_up_to(self->group, values, count, dtype, 0, 7, NULL, NULL, &request));
    else CHECK_OK(gsync_irecv(self->group, values, count, dtype, 0, 7, NULL, &request));
    CHECK_ERROR(gsync_request_wait(request), GSYNC_ERR_MISMATCH, text);
}

static void receive_too_much(struct rank *self) {
    expect_mismatch(self, 3, GSYNC_F32, true, "expects at most 3 x f32");
}

static void receive_another_type(struct rank *self) {
    expect_mismatch(self, 8, GSYNC_I32, true, "expects at most 8 x i32");
}

static void receive_too_little(struct rank *self) {
    expect_mismatch(self, 8, GSYNC_F32, false, "expects 8 x f32");
}

TEST(only_a_shorter_message_of_the_same_type_is_taken_and_only_on_request) {
    run_on_each_transport(2, receive_too_much);
    run_on_each_transport(2, receive_another_type);
    run_on_each_transport(2, receive_too_little);
}

static void wait_for_one_that_left(struct rank *self) {
    float value;
    meet_outside(self);
    if (self->rank == 0)
        CHECK_ERROR(gsync_recv(self->group, &value, 1, GSYNC_F32, 1, 0, NULL), GSYNC_ERR_PEER, "rank 1");
}

TEST(a_receive_from_a_rank_that_left_names_it) { run_on_each_transport(2, wait_for_one_that_left); }

enum { SHORT_TIMEOUT_MS = 100 };

/* Opening a connection may take longer than that on busy cores. */
static void connect_rank_0_to(struct rank *self, int peer) {
    if (self->rank == 0) CHECK_OK(gsync_send(self->group, NULL, 0, GSYNC_I32, peer, 9));
    if (self->rank == peer) CHECK_OK(gsync_recv(self->group, NULL, 0, GSYNC_I32, 0, 9, NULL));
}

/* Rank 0's requests outlast its timeout, and it only tests them. */
static void start_long_ahead(struct rank *self) {
    int values[] = {-1, -1, 7}, value = 8;
    connect_rank_0_to(self, 1);
    if (self->rank == 0) {
        gsync_request *requests[3];
        CHECK_OK(gsync_group_set_timeout(self->group, SHORT_TIMEOUT_MS));
        CHECK_OK(gsync_irecv(self->group, &values[0], 1, GSYNC_I32, 1, 0, NULL, &requests[0]));
        CHECK_OK(gsync_irecv(self->group, &values[1], 1, GSYNC_I32, GSYNC_ANY_SOURCE, 1, NULL, &requests[1]));
        CHECK_OK(gsync_isend(self->group, &values[2], 1, GSYNC_I32, 1, 2, &requests[2]));
        for (int i = 0; i < 8; i++) {
            clock_sleep(SHORT_TIMEOUT_MS * NS_PER_MS);
            CHECK(!gsync_request_test(requests[0]));
        }
        CHECK_OK(gsync_group_set_timeout(self->group, 0));
        CHECK_OK(gsync_barrier(self->group));
        for (int i = 0; i < 3; i++) CHECK_OK(gsync_request_wait(requests[i]));
        CHECK(values[0] == 8 && values[1] == 8);
        return;
    }
    CHECK_OK(gsync_barrier(self->group));
    for (int tag = 0; tag < 2; tag++) CHECK_OK(gsync_send(self->group, &value, 1, GSYNC_I32, 0, tag));
    CHECK_OK(gsync_recv(self->group, &value, 1, GSYNC_I32, 0, 2, NULL));
    CHECK(value == 7);
}

TEST(a_message_that_nobody_waits_for_does_not_time_out) { run_on_each_transport(2, start_long_ahead); }

static void wait_in_vain(struct rank *self) {
    int values[2];
    gsync_request *early, *awaited;
    connect_rank_0_to(self, 2);
    if (self->rank == 0) {
        CHECK_OK(gsync_group_set_timeout(self->group, SHORT_TIMEOUT_MS));
        CHECK_OK(gsync_irecv(self->group, &values[0], 1, GSYNC_I32, 1, 0, NULL, &early));
        CHECK_OK(gsync_isend(self->group, &values[1], 0, GSYNC_I32, 2, 0, &awaited));
        CHECK_ERROR(gsync_request_wait(awaited), GSYNC_ERR_TIMEOUT,
                    "send: timed out after 0.1 s waiting for rank 2");
        CHECK(gsync_request_wait(early) == GSYNC_ERR_TIMEOUT);
    }
    meet_outside(self);
}

TEST(a_timeout_names_the_peer_of_the_message_that_is_waited_for) { run_on_each_transport(3, wait_in_vain); }

/* Rank 0 leaves with a receive open, or with a send if there is a context. */
static void leave_a_message_open(struct rank *self) {
    int value = self->rank;
    meet_outside(self);
    if (self->rank == 0) {
        gsync_request *request;
        if (self->context) CHECK_OK(gsync_isend(self->group, &value, 1, GSYNC_I32, 1, 5, &request));
        else CHECK_OK(gsync_irecv(self->group, &value, 1, GSYNC_I32, 1, 5, NULL, &request));
        gsync_group_destroy(self->group);
        self->group = NULL;
        CHECK_ERROR(gsync_request_wait(request), GSYNC_ERR_ABORTED, "destroyed with requests pending");
    }
    meet_outside(self);
    if (self->rank == 0) return;
    if (self->context) {
        CHECK_ERROR(gsync_barrier(self->group), GSYNC_ERR_ABORTED, "aborted by rank 0");
        return;
    }
    clock_sleep(200 * NS_PER_MS); /* for word of a failure to come, if there were one */
    if (self->rank == 1) CHECK_OK(gsync_send(self->group, &value, 1, GSYNC_I32, 2, 0));
    else CHECK_OK(gsync_recv(self->group, &value, 1, GSYNC_I32, 1, 0, NULL));
    CHECK(value == 1 && gsync_group_status(self->group) == GSYNC_OK);
}

TEST(leaving_with_an_unmatched_receive_harms_nobody) { run_on_each_transport(3, leave_a_message_open); }

TEST(leaving_with_a_message_unsent_fails_the_group) {
    run_ranks((struct ranks){.size = 3, .context = &(int){0}}, leave_a_message_open);
}

static void leave_while_dialling(struct rank *self) {
    pid_t pids[2], pid = getpid();
    CHECK_OK(gsync_allgather(self->group, &pid, pids, 1, GSYNC_I32));
    meet_outside(self);
    if (self->rank == 0) {
        gsync_request *request;
        kill(pids[1], SIGSTOP);
        CHECK_OK(gsync_isend(self->group, &pid, 1, GSYNC_I32, 1, 0, &request));
        clock_sleep(50 * NS_PER_MS); /* for the dialling to begin */
        gsync_group_destroy(self->group);
        self->group = NULL;
        kill(pids[1], SIGCONT);
        CHECK_ERROR(gsync_request_wait(request), GSYNC_ERR_ABORTED, "destroyed with requests pending");
    }
    meet_outside(self);
}

TEST(leaving_cuts_short_a_send_to_a_stopped_rank) {
    run_ranks((struct ranks){.size = 2, .config.transport = GSYNC_TRANSPORT_TCP}, leave_while_dialling);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_match_by_tag_and_keep_their_order),
        cmocka_unit_test(a_receive_from_any_source_names_the_sender),
        cmocka_unit_test(thousands_of_open_messages_match_in_order_with_or_without_a_source),
        cmocka_unit_test(a_pending_receive_goes_on_by_itself_after_blocking_messages),
        cmocka_unit_test(a_message_proceeds_while_its_sender_is_in_a_collective),
        cmocka_unit_test(a_message_of_another_length_fails_both_sides),
        cmocka_unit_test(a_shorter_message_fills_the_start_of_a_buffer_that_allows_it),
        cmocka_unit_test(only_a_shorter_message_of_the_same_type_is_taken_and_only_on_request),
        cmocka_unit_test(a_receive_from_a_rank_that_left_names_it),
        cmocka_unit_test(a_message_that_nobody_waits_for_does_not_time_out),
        cmocka_unit_test(a_timeout_names_the_peer_of_the_message_that_is_waited_for),
        cmocka_unit_test(leaving_with_an_unmatched_receive_harms_nobody),
        cmocka_unit_test(leaving_with_a_message_unsent_fails_the_group),
        cmocka_unit_test(leaving_cuts_short_a_send_to_a_stopped_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
