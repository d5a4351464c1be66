#include <stdlib.h>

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

static void wait_for_one_that_left(struct rank *self) {
    float value;
    meet_outside(self);
    if (self->rank == 0)
        CHECK_ERROR(gsync_recv(self->group, &value, 1, GSYNC_F32, 1, 0, NULL), GSYNC_ERR_PEER, "rank 1");
}

TEST(a_receive_from_a_rank_that_left_names_it) { run_on_each_transport(2, wait_for_one_that_left); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_match_by_tag_and_keep_their_order),
        cmocka_unit_test(a_receive_from_any_source_names_the_sender),
        cmocka_unit_test(thousands_of_open_messages_match_in_order_with_or_without_a_source),
        cmocka_unit_test(a_pending_receive_goes_on_by_itself_after_blocking_messages),
        cmocka_unit_test(a_message_proceeds_while_its_sender_is_in_a_collective),
        cmocka_unit_test(a_message_of_another_length_fails_both_sides),
        cmocka_unit_test(a_receive_from_a_rank_that_left_names_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
