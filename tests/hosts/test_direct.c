/* The ranks of a host read each other's data directly, also in a collective that spans several hosts. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/copy.h"
#include "group/state.h"
#include "support/cache.h"
#include "support/calls.h"
#include "support/hosts.h"
#include "transport/shm/segment.h"

enum { HOST_COUNT = 2, COUNT = 3 << 18, BYTES = COUNT * sizeof(float) };

static struct hosts *hosts;

static uint64_t bytes_through_rings(const gsync_group *group) {
    const struct shm_segment *segment = segment_of(&group->comm.base);
    uint64_t bytes = 0;
    for (int to = 0; to < segment->ranks; to++)
        bytes += segment_ring(segment, CHANNEL_COLLECTIVES, gsync_local_rank(group), to)->written;
    return bytes;
}

/* The arena never reuses a range, so its file grows with every staging buffer. */
static off_t arena_bytes(void) {
    struct shared_file *file;
    struct stat about;
    CHECK_OK(arena_retain(&file));
    CHECK(fstat(shared_file_descriptor(file), &about) == 0);
    arena_release();
    return about.st_size;
}

static void fill(float *values, int rank) {
    for (int i = 0; i < COUNT; i++) values[i] = (float)(i % 1000 + rank);
}

static void check_sums(const float *values, int size) {
    int sum_of_ranks = size * (size - 1) / 2;
    for (int i = 0; i < COUNT; i++) CHECK(values[i] == (float)(i % 1000 * size + sum_of_ranks));
}

static void use_each_collective(struct rank *self, float *values) {
    size_t part = COUNT / self->size;
    float *own = values + part * self->rank;
    fill(values, self->rank);
    CHECK_OK(gsync_allreduce(self->group, values, values, COUNT, GSYNC_F32, GSYNC_SUM));
    check_sums(values, self->size);
    fill(values, self->rank);
    CHECK_OK(gsync_reduce_scatter(self->group, values, own, part, GSYNC_F32, GSYNC_SUM));
    CHECK_OK(gsync_allgather(self->group, own, values, part, GSYNC_F32));
    check_sums(values, self->size);
    if (self->rank != 1) memset(values, 0, BYTES);
    CHECK_OK(gsync_broadcast(self->group, values, COUNT, GSYNC_F32, 1));
    check_sums(values, self->size);
}

static void count_copies(struct rank *self) {
    float *shared, *own = malloc(BYTES);
    CHECK(own);
    CHECK_OK(gsync_alloc(self->group, BYTES, (void **)&shared));
    off_t before = arena_bytes();
    use_each_collective(self, shared);
    CHECK(arena_bytes() == before);
    use_each_collective(self, own);
    CHECK(arena_bytes() > before && bytes_through_rings(self->group) < BYTES / 100);
    gsync_free(self->group, shared);
    free(own);
}

TEST(no_data_passes_through_rings_and_shared_buffers_are_not_staged) {
    struct ranks ranks = {.config.algorithm = GSYNC_ALGORITHM_HIERARCHICAL};
    run_ranks_on_hosts(hosts, (int[]){3, 3}, ranks, count_copies);
}

/* Rank 1 has private buffers, and the others shared ones. No output starts at a cache line. */
static void stream_results(struct rank *self) {
    enum { LARGE = UNCACHED_BYTES / sizeof(float) + 1001 };
    size_t bytes = (2 * (size_t)LARGE + 8) * sizeof(float);
    float *input = self->rank == 1 ? malloc(bytes) : NULL;
    if (self->rank != 1) CHECK_OK(gsync_alloc(self->group, bytes, (void **)&input));
    CHECK(input);
    float *output = input + LARGE + self->rank;
    for (int i = 0; i < LARGE; i++) input[i] = (float)(i % 1000 + self->rank);
    output[LARGE] = -1;
    CHECK_OK(gsync_allreduce(self->group, input, output, LARGE, GSYNC_F32, GSYNC_AVG));
    for (int i = 0; i < LARGE; i++)
        CHECK(output[i] == (float)(i % 1000) + 1.5F && input[i] == (float)(i % 1000 + self->rank));
    CHECK_OK(gsync_broadcast(self->group, self->rank == 1 ? input : output, LARGE, GSYNC_F32, 1));
    for (int i = 0; self->rank != 1 && i < LARGE; i++) CHECK(output[i] == (float)(i % 1000 + 1));
    CHECK(output[LARGE] == -1);
    if (self->rank == 1) free(input);
    else gsync_free(self->group, input);
}

TEST(results_that_are_too_large_for_the_cache_are_whole_on_one_host_and_on_two) {
    enum cache_kind real = cache_kind;
    pretend_cache_kind(CACHE_MOVING);
    run_ranks((struct ranks){.size = 4}, stream_results);
    run_ranks_on_hosts(hosts, (int[]){2, 2}, (struct ranks){0}, stream_results);
    cache_kind = real;
}

/* The victim overwrites and frees its buffer as soon as its call has failed, while others may be reading it.
 */
static void abort_a_call(const gsync_group_config *config, int victim, int64_t after_ns) {
    gsync_group *group;
    gsync_request *request = NULL;
    float *values;
    int rank = config->rank;
    CHECK_OK(gsync_group_create(config, &group));
    CHECK_OK(gsync_alloc(group, BYTES, (void **)&values));
    fill(values, rank);
    gsync_status status = gsync_barrier(group);
    if (status == GSYNC_OK)
        status = gsync_iallreduce(group, values, values, COUNT, GSYNC_F32, GSYNC_SUM, &request);
    if (rank == victim) {
        clock_sleep(after_ns);
        gsync_group_abort(group, "enough");
    }
    if (status == GSYNC_OK) status = gsync_request_wait(request);
    if (status == GSYNC_OK) check_sums(values, gsync_world_size(group));
    else CHECK_ERROR(status, GSYNC_ERR_ABORTED, "enough");
    memset(values, 0xff, BYTES);
    gsync_free(group, values);
    gsync_group_destroy(group);
}

static void abort_calls(struct rank *self) {
    for (int i = 0; i < 8; i++) abort_a_call(&self->config, i % self->size, i * NS_PER_MS);
}

TEST(a_failed_call_never_spoils_the_result_of_another_rank) {
    run_ranks_on_hosts(hosts, (int[]){3, 1}, (struct ranks){.no_group = true}, abort_calls);
}

static void *run_thread_rank(void *config) {
    static const int PLACES[] = {0, 0, 1, 1};
    gsync_group *group;
    struct calls calls = {7, 60000, .hosts = PLACES};
    CHECK_OK(gsync_group_create(config, &group));
    for (int i = 0; i < 12; i++) CHECK_OK(random_call(group, &calls));
    gsync_group_destroy(group);
    for (int i = 0; i < 4; i++) abort_a_call(config, i, i * NS_PER_MS);
    return NULL;
}

static void run_two_thread_ranks(struct rank *self) {
    gsync_group_config configs[2] = {self->config, self->config};
    pthread_t other;
    for (int i = 0; i < 2; i++) configs[i].rank = 2 * self->rank + i, configs[i].world_size = 2 * self->size;
    CHECK(pthread_create(&other, NULL, run_thread_rank, &configs[1]) == 0);
    run_thread_rank(&configs[0]);
    pthread_join(other, NULL);
}

TEST(the_ranks_of_a_host_may_be_threads) {
    run_ranks_on_hosts(hosts, (int[]){1, 1}, (struct ranks){.no_group = true}, run_two_thread_ranks);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_data_passes_through_rings_and_shared_buffers_are_not_staged),
        cmocka_unit_test(results_that_are_too_large_for_the_cache_are_whole_on_one_host_and_on_two),
        cmocka_unit_test(a_failed_call_never_spoils_the_result_of_another_rank),
        cmocka_unit_test(the_ranks_of_a_host_may_be_threads),
    };
    hosts = hosts_create(HOST_COUNT);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    hosts_destroy(hosts);
    return failures;
}
