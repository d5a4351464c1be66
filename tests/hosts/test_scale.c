/* 128 processes on 16 hosts. */
#include <stdio.h>

#include "base/types.h"
#include "hosts/sockets.h"
#include "support/calls.h"
#include "support/hosts.h"

enum { RANKS = 128, HOST_COUNT = 16, COUNT = 1 << 18 };

static void reduce_a_mebibyte(const struct rank *self) {
    static int32_t values[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = i + self->rank;
    CHECK_OK(gsync_allreduce(self->group, values, values, COUNT, GSYNC_I32, GSYNC_SUM));
    for (int i = 0; i < COUNT; i++) CHECK(values[i] == RANKS * i + RANKS * (RANKS - 1) / 2);
}

static void work(struct rank *self) {
    int control = connections_that_received(1);
    reduce_a_mebibyte(self);
    ((int *)self->shared)[self->rank] = connections_that_received(1) - control;
    meet_outside(self);
    struct calls calls = {.seed = 5, .largest_count = 1500, .hosts = self->context};
    for (int i = 0; i < 12; i++) CHECK_OK(random_call(self->group, &calls));
}

TEST(ranks_scattered_unevenly_get_right_results_over_few_connections) {
    struct hosts *hosts = hosts_create(HOST_COUNT);
    int host_of[RANKS], most = 0;
    uint64_t seed = 1;
    for (int rank = 0; rank < RANKS; rank++)
        host_of[rank] = rank < HOST_COUNT ? rank : (int)random_below(&seed, HOST_COUNT);
    const int *connections =
        run_ranks_placed(hosts, host_of, (struct ranks){RANKS, .context = host_of}, work);
    hosts_destroy(hosts);
    for (int rank = 0; rank < RANKS; rank++) most = connections[rank] > most ? connections[rank] : most;
    printf("an all-reduce opened at most %d connections on a rank\n", most);
    assert_in_range(most, 1, HOST_COUNT);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_scattered_unevenly_get_right_results_over_few_connections)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
