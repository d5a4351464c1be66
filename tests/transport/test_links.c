/* One suite for every kind of link, and the frames on them. */
#include "support/test.h"

#include <stdlib.h>
#include <sys/socket.h>

#include "transport/frame.h"
#include "transport/shm/link.h"
#include "transport/tcp/link.h"

enum { RING_BYTES = 4096, PAYLOAD_MAX = 300000, PARTS_MAX = 6, LINK_KINDS = 3 };

struct pair {
    struct link *ends[2];
    struct shm_ring *rings[2];
    struct event_count event_count;
};

/* The kinds are shared memory, one stream socket and three. */
static void open_pair(int kind, struct pair *pair) {
    *pair = (struct pair){0};
    int count = 2 * kind - 1, sockets[2][TCP_CONNECTIONS_MAX];
    for (int i = 0; i < count; i++) {
        int both[2];
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, both), 0);
        sockets[0][i] = both[0], sockets[1][i] = both[1];
    }
    for (int end = 0; end < 2; end++)
        pair->rings[end] =
            memset(aligned_alloc(alignof(struct shm_ring), sizeof(struct shm_ring) + RING_BYTES), 0,
                   sizeof(struct shm_ring));
    for (int end = 0; end < 2; end++) {
        if (kind == 0)
            assert_ok(shm_link_create(pair->rings[end], pair->rings[!end], RING_BYTES, &pair->event_count,
                                      &pair->ends[end]));
        else assert_ok(tcp_link_create(sockets[end], count, &pair->ends[end]));
    }
}

static void close_pair(struct pair *pair) {
    for (int end = 0; end < 2; end++) {
        if (pair->ends[end]) pair->ends[end]->ops->close(pair->ends[end]);
        free(pair->rings[end]);
    }
}

static const struct call_signature CALL = {.number = 3, .count = 9, .kind = CALL_ALLREDUCE};

static void begin_in_random_parts(struct frame_transfer *transfer, char *payload, size_t bytes,
                                  uint64_t *seed) {
    transfer->call = &CALL;
    for (transfer->count = 1; bytes > 0; transfer->count++) {
        size_t length = transfer->count == PARTS_MAX - 1 ? bytes : 1 + random_below(seed, bytes);
        transfer->parts[transfer->count] = (struct iovec){payload, length};
        payload += length, bytes -= length;
    }
    frame_begin(transfer);
}

static bool goes_on(enum frame_state state) { return state == FRAME_WAITING || state == FRAME_MOVING; }

/* Damages the byte at `damage`, counting from the start of the header, if the frame is that long. */
static enum frame_state pass_frame(struct pair *pair, size_t bytes, size_t damage, uint64_t *seed) {
    static char sent[PAYLOAD_MAX], received[PAYLOAD_MAX];
    for (size_t i = 0; i < bytes; i++) sent[i] = (char)random_next(seed);
    struct iovec parts[2][PARTS_MAX];
    int from = (int)random_below(seed, 2);
    struct frame_transfer out = {
        .link = pair->ends[from], .direction = OUTGOING, .checksum = true, .parts = parts[0]};
    struct frame_transfer in = {
        .link = pair->ends[!from], .direction = INCOMING, .checksum = true, .parts = parts[1]};
    begin_in_random_parts(&out, sent, bytes, seed);
    begin_in_random_parts(&in, received, bytes, seed);
    if (damage < sizeof out.header) ((char *)&out.header)[damage] ^= 0x10;
    else if (damage - sizeof out.header < bytes) sent[damage - sizeof out.header] ^= 0x10;

    enum frame_state sending = FRAME_WAITING, receiving = FRAME_WAITING;
    while (goes_on(receiving)) {
        if (goes_on(sending) && random_below(seed, 2)) sending = frame_advance(&out);
        else receiving = frame_advance(&in);
    }
    if (receiving == FRAME_DONE) assert_true(sending == FRAME_DONE && memcmp(sent, received, bytes) == 0);
    return receiving;
}

TEST(frames_arrive_whole_however_each_side_cuts_them) {
    for (uint64_t kind = 0, seed = 1; kind < LINK_KINDS; kind++) {
        struct pair pair;
        open_pair((int)kind, &pair);
        for (int i = 0; i < 60; i++)
            assert_int_equal(pass_frame(&pair, random_below(&seed, PAYLOAD_MAX >> i % 19), SIZE_MAX, &seed),
                             FRAME_DONE);
        close_pair(&pair);
    }
}

TEST(any_damaged_byte_is_caught) {
    for (uint64_t damage = 0, seed = 2; damage < sizeof(struct frame_header) + 100; damage++) {
        struct pair pair;
        open_pair((int)(damage % LINK_KINDS), &pair);
        assert_int_equal(pass_frame(&pair, 100, damage, &seed), FRAME_CORRUPT);
        close_pair(&pair);
    }
}

TEST(a_closed_connection_breaks_a_transfer_without_a_signal) {
    struct pair pair;
    open_pair(1, &pair);
    pair.ends[1]->ops->close(pair.ends[1]);
    pair.ends[1] = NULL;
    for (int direction = OUTGOING; direction <= INCOMING; direction++) {
        struct iovec parts[1];
        struct frame_transfer transfer = {
            .link = pair.ends[0], .direction = direction, .call = &CALL, .parts = parts, .count = 1};
        frame_begin(&transfer);
        assert_int_equal(frame_advance(&transfer), FRAME_BROKEN);
    }
    close_pair(&pair);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frames_arrive_whole_however_each_side_cuts_them),
        cmocka_unit_test(any_damaged_byte_is_caught),
        cmocka_unit_test(a_closed_connection_breaks_a_transfer_without_a_signal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
