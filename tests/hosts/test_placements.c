/* Right results wherever the ranks are. */
#include "base/types.h"
#include "support/calls.h"
#include "support/hosts.h"

enum { HOST_COUNT = 4, MOST_RANKS = 9 };

static struct hosts *hosts;

static const int INTERLEAVED[] = {1, 0, 1, 2, 0, 1, 1};

static void check_place(const struct rank *self, const int *host_of) {
    int before = 0, beside = 0;
    for (int rank = 0; rank < self->size; rank++) {
        beside += host_of[rank] == host_of[self->rank];
        before += host_of[rank] == host_of[self->rank] && rank < self->rank;
    }
    CHECK(gsync_local_rank(self->group) == before && gsync_local_size(self->group) == beside);
}

static void make_calls(gsync_group *group, struct calls calls, int count) {
    for (int i = 0; i < count; i++) CHECK_OK(random_call(group, &calls));
}

/* The reference is the sum tree to the last bit, so all that agree with it agree with each other. */
static void use_every_algorithm_and_transport(struct rank *self) {
    check_place(self, INTERLEAVED);
    for (gsync_algorithm algorithm = 0; algorithm <= GSYNC_ALGORITHM_HIERARCHICAL; algorithm++) {
        for (int tcp = 0; tcp < 2 && algorithm != GSYNC_ALGORITHM_DIRECT; tcp++) {
            gsync_group *group;
            gsync_group_config config = {sizeof config, .algorithm = algorithm, .chunk_bytes = 2048,
                                         .transport = tcp ? GSYNC_TRANSPORT_TCP : GSYNC_TRANSPORT_AUTO};
            CHECK_OK(gsync_group_duplicate(self->group, &config, &group));
            make_calls(group, (struct calls){1, 6000, algorithm == GSYNC_ALGORITHM_RING, INTERLEAVED}, 20);
            gsync_group_destroy(group);
        }
    }
}

TEST(uneven_interleaved_hosts_give_the_same_bits_on_every_transport) {
    run_ranks_placed(hosts, INTERLEAVED, (struct ranks){.size = COUNT_OF(INTERLEAVED)},
                     use_every_algorithm_and_transport);
}

static void make_calls_in_place(struct rank *self) {
    const struct calls *calls = self->context;
    check_place(self, calls->hosts);
    make_calls(self->group, *calls, 16);
}

TEST(any_placement_and_number_of_connections_is_right) {
    for (uint64_t round = 0, seed = 2; round < 8; round++) {
        int host_of[MOST_RANKS], size = 2 + (int)random_below(&seed, MOST_RANKS - 1);
        for (int rank = 0; rank < size; rank++) host_of[rank] = (int)random_below(&seed, HOST_COUNT);
        struct calls calls = {seed, 400000 / size, .hosts = host_of};
        gsync_group_config config = {.connections = (int)round, .checksum = round % 2};
        run_ranks_placed(hosts, host_of, (struct ranks){size, .config = config, .context = &calls},
                         make_calls_in_place);
    }
}

static void split_by_host_and_across(struct rank *self) {
    gsync_group *local, *across;
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    CHECK_OK(gsync_group_split(self->group, INTERLEAVED[self->rank], 0, &local));
    CHECK_OK(gsync_group_split(self->group, gsync_local_rank(self->group) == 0 ? 0 : -1, 0, &across));
    make_calls(local, (struct calls){.seed = 3, 5000}, 10);
    CHECK_OK(gsync_group_get_stats(local, &stats));
    CHECK(stats.hosts == 1 && stats.transport == GSYNC_TRANSPORT_SHM);
    if (across) {
        make_calls(across, (struct calls){.seed = 4, 5000}, 10);
        CHECK_OK(gsync_group_get_stats(across, &stats));
        CHECK(stats.hosts == 3 && stats.transport == GSYNC_TRANSPORT_TCP);
    }
    gsync_group_destroy(local);
    gsync_group_destroy(across);
}

TEST(a_part_uses_the_transport_that_suits_its_own_ranks) {
    run_ranks_placed(hosts, INTERLEAVED, (struct ranks){.size = COUNT_OF(INTERLEAVED)},
                     split_by_host_and_across);
}

static void send_to_everybody(struct rank *self) {
    enum { COUNT = 100000 };
    static int32_t sent[COUNT], received[COUNT];
    gsync_request *requests[MOST_RANKS];
    for (int i = 0; i < COUNT; i++) sent[i] = i * self->size + self->rank;
    for (int peer = 0; peer < self->size; peer++)
        CHECK_OK(gsync_isend(self->group, sent, COUNT, GSYNC_I32, peer, 0, &requests[peer]));
    unsigned heard = 0;
    for (int turn = 0, sender; turn < self->size; turn++, heard |= 1U << sender) {
        CHECK_OK(gsync_recv(self->group, received, COUNT, GSYNC_I32, GSYNC_ANY_SOURCE, 0, &sender));
        for (int i = 0; i < COUNT; i++) CHECK(received[i] == i * self->size + sender);
    }
    CHECK(heard == (1U << self->size) - 1);
    for (int peer = 0; peer < self->size; peer++) CHECK_OK(gsync_request_wait(requests[peer]));
}

TEST(messages_come_from_near_and_far_at_once) {
    run_ranks_placed(hosts, INTERLEAVED, (struct ranks){.size = COUNT_OF(INTERLEAVED)}, send_to_everybody);
}

static void ask_for_shared_memory(struct rank *self) {
    CHECK_ERROR(gsync_group_create(&self->config, &self->group), GSYNC_ERR_UNSUPPORTED, "rank 2 (host1");
}

TEST(shared_memory_across_hosts_is_refused_naming_the_remote_rank) {
    run_ranks_on_hosts(hosts, (int[HOST_COUNT]){2, 1},
                       (struct ranks){.no_group = true, .config.transport = GSYNC_TRANSPORT_SHM},
                       ask_for_shared_memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(uneven_interleaved_hosts_give_the_same_bits_on_every_transport),
        cmocka_unit_test(any_placement_and_number_of_connections_is_right),
        cmocka_unit_test(a_part_uses_the_transport_that_suits_its_own_ranks),
        cmocka_unit_test(messages_come_from_near_and_far_at_once),
        cmocka_unit_test(shared_memory_across_hosts_is_refused_naming_the_remote_rank),
    };
    hosts = hosts_create(HOST_COUNT);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    hosts_destroy(hosts);
    return failures;
}
