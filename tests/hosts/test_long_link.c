/* Collectives over a link with a delay: what they keep in flight, and what the group measures. */
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "group/state.h"
#include "hosts/counted_calls.h"
#include "membership/state.h"
#include "os/tcp.h"
#include "support/calls.h"
#include "support/holdings.h"

enum { HOST_COUNT = 3, CHUNK_BYTES = 256, MEGABITS = 100 };

static const int64_t ROUND_TRIP_NS = 10 * NS_PER_MS;

static struct hosts *lockstep, *limited;

/* Each call has 16 blocks or so, and would take a trip for each if it waited for them in turn. */
static void count_trips_of_many_blocks(struct rank *self) {
    CHECK_TRIPS(lockstep, self, allreduce, 1);
    CHECK_TRIPS(lockstep, self, allgather, 1);
    CHECK_TRIPS(lockstep, self, alltoall, 1);
    CHECK_TRIPS(lockstep, self, reduce_scatter, 1);
}

TEST(many_blocks_cross_a_long_link_in_one_trip) {
    struct ranks ranks = {.config.chunk_bytes = CHUNK_BYTES};
    run_ranks_on_hosts(lockstep, (int[HOST_COUNT]){1, 1}, ranks, count_trips_of_many_blocks);
    run_ranks_on_hosts(lockstep, (int[HOST_COUNT]){2, 3}, ranks, count_trips_of_many_blocks);
}

static void count_trips_to_all_hosts(struct rank *self) {
    CHECK_TRIPS(lockstep, self, barrier, 1);
    CHECK_TRIPS(lockstep, self, allreduce, 1);
    CHECK_TRIPS(lockstep, self, allgather, 1);
}

TEST(a_long_link_favours_the_schedule_with_the_fewest_trips) {
    run_ranks_on_hosts(lockstep, (int[]){2, 1, 2}, (struct ranks){0}, count_trips_to_all_hosts);
}

static void use_a_new_group(struct rank *self) {
    gsync_group *duplicate;
    CHECK_OK(gsync_group_duplicate(self->group, NULL, &duplicate));
    CHECK_OK(gsync_barrier(duplicate));
    gsync_group_destroy(duplicate);
}

/* Each call takes a trip, and so does the claim before its receiver can send. A handshake takes six. The
 * spares are replaced while count_trips waits for silence. */
static void count_trips_of_a_new_group(struct rank *self) { CHECK_TRIPS(lockstep, self, use_a_new_group, 3); }

TEST(a_new_group_takes_spare_connections_and_needs_no_handshake) {
    run_ranks_on_hosts(lockstep, (int[]){1, 1, 1}, (struct ranks){0}, count_trips_of_a_new_group);
}

static int count_ready_spares(struct job *job) {
    int count = 0;
    pthread_mutex_lock(&job->lock);
    for (int place = 0; place < SPARES_PER_MEMBER; place++)
        count += job->spares.dialled[!job_self(job)][place].state == SPARE_READY;
    pthread_mutex_unlock(&job->lock);
    return count;
}

static void await_spares(struct rank *self) {
    while (count_ready_spares(self->group->health->job) < SPARES_PER_MEMBER) clock_sleep(NS_PER_MS);
    meet_outside(self);
}

/* Rank 1 stops listening on its spares without telling rank 0, as when a router forgets them. */
static void lose_the_spares(struct rank *self) {
    struct job *job = self->group->health->job;
    await_spares(self);
    pthread_mutex_lock(&job->lock);
    if (self->rank == 1) job->spares.accepted_count = 0;
    pthread_mutex_unlock(&job->lock);
    meet_outside(self);
    CHECK_OK(gsync_group_set_timeout(self->group, 200));
    CHECK(gsync_barrier(self->group) != GSYNC_OK);
    CHECK_OK(gsync_group_set_timeout(self->group, 0));
    gsync_group *next;
    CHECK_OK(gsync_group_shrink(self->group, &next));
    gsync_group_destroy(self->group);
    self->group = next;
    await_spares(self);
    use_a_new_group(self);
}

TEST(a_shrink_that_loses_no_rank_replaces_spares_that_have_stopped_working) {
    run_ranks_on_hosts(limited, (int[]){1, 1}, (struct ranks){0}, lose_the_spares);
}

/* Rank 0 has room for its own connections, but not for the handshakes of 30 spares besides. */
static void run_near_the_descriptor_limit(struct rank *self) {
    rlim_t limit = (rlim_t)holdings_now().descriptors + 22;
    if (self->rank == 0) CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}) == 0);
    CHECK_OK(gsync_group_create(&self->config, &self->group));
    alltoall(self);
    for (int i = 0; i < 3; i++) use_a_new_group(self);
    gsync_group *duplicate;
    CHECK_OK(gsync_group_duplicate(self->group, NULL, &duplicate));
    CHECK_OK(gsync_alltoall(duplicate, input, output, COUNT, GSYNC_F32));
    gsync_group_destroy(duplicate);
}

TEST(spares_leave_a_rank_that_has_few_descriptors_alone) {
    run_ranks_on_hosts(limited, (int[]){1, 5}, (struct ranks){.no_group = true},
                       run_near_the_descriptor_limit);
}

/* The root has left the job by the time its claim arrives, with the data right behind it. */
static void claim_and_leave(struct rank *self) {
    struct holdings before = holdings_now();
    setenv("GRADSYNC_ENCRYPT", self->context, true);
    CHECK_OK(gsync_group_create(&self->config, &self->group));
    await_spares(self);
    int32_t value = self->rank == 0 ? 7 : 0;
    CHECK_OK(gsync_broadcast(self->group, &value, 1, GSYNC_I32, 0));
    CHECK(value == 7);
    gsync_group_destroy(self->group);
    self->group = NULL;
    CHECK(holdings_now().descriptors == before.descriptors);
}

TEST(a_rank_may_leave_right_after_it_has_claimed_a_spare) {
    for (int encrypts = 0; encrypts < 2; encrypts++)
        run_ranks_on_hosts(limited, (int[]){1, 1},
                           (struct ranks){.no_group = true, .context = encrypts ? "on" : "off"},
                           claim_and_leave);
}

static void count_trips_around_the_ring(struct rank *self) {
    CHECK_TRIPS(lockstep, self, broadcast, 2);
    CHECK_TRIPS(lockstep, self, allreduce, 4);
}

TEST(blocks_that_are_forwarded_add_no_trips) {
    struct ranks ranks = {.config = {.chunk_bytes = CHUNK_BYTES, .algorithm = GSYNC_ALGORITHM_RING}};
    run_ranks_on_hosts(lockstep, (int[]){1, 1, 1}, ranks, count_trips_around_the_ring);
}

static void make_random_calls(struct rank *self) {
    struct calls *calls = self->context;
    for (int i = 0; i < 8; i++) CHECK_OK(random_call(self->group, calls));
}

TEST(a_window_of_ticks_gives_the_same_bits) {
    static const int PLACES[] = {1, 0, 1, 2, 0, 1};
    for (gsync_algorithm algorithm = 0; algorithm <= GSYNC_ALGORITHM_HIERARCHICAL; algorithm++) {
        if (algorithm == GSYNC_ALGORITHM_DIRECT) continue;
        struct calls calls = {algorithm + 1, 6000, algorithm == GSYNC_ALGORITHM_RING, PLACES};
        gsync_group_config config = {
            .algorithm = algorithm, .chunk_bytes = CHUNK_BYTES, .checksum = algorithm % 2};
        run_ranks_placed(lockstep, PLACES,
                         (struct ranks){COUNT_OF(PLACES), .config = config, .context = &calls},
                         make_random_calls);
    }
}

/* An all-reduce of these sizes is one-shot. The small chunk makes its messages within a host direct. */
TEST(short_calls_on_uneven_hosts_give_the_same_bits) {
    static const int PLACES[] = {1, 0, 1, 2, 0, 1};
    for (uint64_t seed = 1; seed <= 4; seed++) {
        struct calls calls = {seed, 200, false, PLACES};
        struct ranks ranks = {COUNT_OF(PLACES), .config.chunk_bytes = seed % 2 * CHUNK_BYTES,
                              .context = &calls};
        run_ranks_placed(lockstep, PLACES, ranks, make_random_calls);
    }
}

/* The estimate starts at 30 times the link's rate, and must come near it. Load spoils single samples. */
static void measure(struct rank *self) {
    static float values[1 << 17];
    const struct network_model *model = &self->group->comm.network.model;
    struct network_model *models = self->shared;
    CHECK(model->delay >= (double)ROUND_TRIP_NS / 2);
    for (int call = 0; model->per_byte < 8000.0 / MEGABITS / 2; call++) {
        CHECK(call < 100);
        if (self->rank == call % self->size) clock_sleep(2 * ROUND_TRIP_NS);
        CHECK_OK(gsync_allreduce(self->group, values, values, COUNT_OF(values), GSYNC_F32, GSYNC_SUM));
        models[self->rank] = *model;
        meet_outside(self);
        CHECK(model->delay == models[0].delay && model->per_byte == models[0].per_byte);
        meet_outside(self);
    }
    CHECK(model->delay >= (double)ROUND_TRIP_NS / 2 && model->delay < NS_PER_S);
}

TEST(all_ranks_agree_on_the_measured_delay_and_bandwidth) {
    run_ranks_on_hosts(limited, (int[]){2, 1}, (struct ranks){0}, measure);
}

static int send_buffer_bytes(int fd) {
    int bytes = 0;
    getsockopt(fd, SOL_SOCKET, SO_SNDBUF, &bytes, &(socklen_t){sizeof bytes});
    return bytes;
}

/* The kernel says what it allows when it is asked for far more. */
static void find_large_send_buffer(struct rank *self) {
    int probe = socket(AF_INET, SOCK_STREAM, 0), largest = 0;
    CHECK(setsockopt(probe, SOL_SOCKET, SO_SNDBUF, &(int){8 << 20}, sizeof(int)) == 0);
    allreduce(self);
    for (int fd = 0; fd < 256; fd++)
        if (fd != probe && tcp_least_round_trip_ns(fd) > 0)
            largest = (int)max_size(largest, send_buffer_bytes(fd));
    /* Older kernels do not show the limit in a network namespace. */
    CHECK(largest == send_buffer_bytes(probe) || access("/proc/sys/net/core/wmem_max", R_OK) != 0);
    meet_outside(self);
}

TEST(a_long_link_gets_the_largest_send_buffer_that_the_host_allows) {
    for (int host = 0; host < 2; host++)
        hosts_shell(limited, host, "echo 4096 16384 131072 >/proc/sys/net/ipv4/tcp_wmem");
    run_ranks_on_hosts(limited, (int[]){1, 1}, (struct ranks){0}, find_large_send_buffer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_blocks_cross_a_long_link_in_one_trip),
        cmocka_unit_test(a_long_link_favours_the_schedule_with_the_fewest_trips),
        cmocka_unit_test(a_new_group_takes_spare_connections_and_needs_no_handshake),
        cmocka_unit_test(a_shrink_that_loses_no_rank_replaces_spares_that_have_stopped_working),
        cmocka_unit_test(spares_leave_a_rank_that_has_few_descriptors_alone),
        cmocka_unit_test(a_rank_may_leave_right_after_it_has_claimed_a_spare),
        cmocka_unit_test(blocks_that_are_forwarded_add_no_trips),
        cmocka_unit_test(a_window_of_ticks_gives_the_same_bits),
        cmocka_unit_test(short_calls_on_uneven_hosts_give_the_same_bits),
        cmocka_unit_test(all_ranks_agree_on_the_measured_delay_and_bandwidth),
        cmocka_unit_test(a_long_link_gets_the_largest_send_buffer_that_the_host_allows),
    };
    lockstep = hosts_create(HOST_COUNT);
    hosts_delay(lockstep, (struct delay_line_config){.round_trip_ns = ROUND_TRIP_NS, .lockstep = true});
    limited = hosts_create(2);
    hosts_delay(limited, (struct delay_line_config){.round_trip_ns = ROUND_TRIP_NS, .megabits = MEGABITS});
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    hosts_destroy(limited);
    hosts_destroy(lockstep);
    return failures;
}
