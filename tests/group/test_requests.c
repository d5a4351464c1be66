#include "base/clock.h"
#include "group/state.h"
#include "support/ways.h"

static void mix_blocking_and_not(struct rank *self) {
    enum { CALLS = 50 };
    gsync_request *requests[CALLS];
    int64_t value = 1, parts[3] = {0};
    size_t counts[] = {1, 1, 1};
    gsync_request *gathering;
    parts[self->rank] = self->rank + 1;
    CHECK_OK(gsync_iallgatherv(self->group, parts, parts, counts, GSYNC_I64, &gathering));
    memset(counts, 0, sizeof counts);
    for (int i = 0; i < CALLS; i++)
        CHECK_OK(gsync_iallreduce(self->group, &value, &value, 1, GSYNC_I64, i < 20 ? GSYNC_SUM : GSYNC_MAX,
                                  &requests[i]));
    CHECK_OK(gsync_allreduce(self->group, &value, &value, 1, GSYNC_I64, GSYNC_SUM));
    CHECK(value == INT64_C(10460353203)); /* 3^21 */
    for (int i = CALLS; i-- > 0;) {
        CHECK(gsync_request_test(requests[i]));
        CHECK_OK(gsync_request_wait(requests[i]));
    }
    CHECK_OK(gsync_request_wait(gathering));
    CHECK(parts[0] == 1 && parts[1] == 2 && parts[2] == 3);
}

TEST(calls_run_in_the_order_that_they_were_made) {
    run_each_way((struct ranks){.size = 3, .threads = true}, mix_blocking_and_not);
}

static void only_test(struct rank *self) {
    gsync_request *request;
    if (self->rank == 1) meet_outside(self);
    CHECK_OK(gsync_ibarrier(self->group, &request));
    if (self->rank == 0) {
        CHECK(!gsync_request_test(request));
        meet_outside(self);
    }
    while (!gsync_request_test(request)) clock_sleep(NS_PER_MS);
    CHECK_OK(gsync_request_wait(request));
}

TEST(a_request_proceeds_with_nobody_waiting_for_it) {
    run_each_way((struct ranks){.size = 2, .threads = true}, only_test);
}

static void destroy_with_requests(struct rank *self) {
    gsync_request *requests[3];
    float value;
    meet_outside(self);
    if (self->rank == 0) {
        CHECK_OK(gsync_ibarrier(self->group, &requests[0]));
        CHECK_OK(gsync_ibarrier(self->group, &requests[1]));
        CHECK_OK(gsync_irecv(self->group, &value, 1, GSYNC_F32, 1, 0, NULL, &requests[2]));
        gsync_group_destroy(self->group);
        self->group = NULL;
        for (int i = 0; i < 3; i++)
            CHECK_ERROR(gsync_request_wait(requests[i]), GSYNC_ERR_ABORTED,
                        "destroyed with requests pending");
    }
    meet_outside(self);
}

TEST(requests_can_be_waited_for_after_their_group_is_destroyed) {
    run_each_way((struct ranks){.size = 2, .threads = true}, destroy_with_requests);
}

static atomic_bool waking, destroyed;

/* As if the waiter lost its core just as it went to wake the progress thread. */
static void wake_late(gsync_group *group) {
    bool first = !atomic_exchange(&waking, true);
    for (int i = 0; first && i < 100 && !atomic_load(&destroyed); i++) clock_sleep(NS_PER_MS);
    CHECK(!atomic_load(&destroyed));
    messages_wake(group);
}

static void *wait_in_vain(void *request) {
    CHECK_ERROR(gsync_request_wait(request), GSYNC_ERR_ABORTED, "destroyed with requests pending");
    return NULL;
}

static void destroy_under_a_waiter(struct rank *self) {
    gsync_request *request;
    pthread_t waiter;
    float value;
    self->group->p2p.wake = wake_late;
    CHECK_OK(gsync_irecv(self->group, &value, 1, GSYNC_F32, 0, 0, NULL, &request));
    while (!atomic_load(&self->group->p2p.in_background)) clock_sleep(NS_PER_MS);
    CHECK(pthread_create(&waiter, NULL, wait_in_vain, request) == 0);
    while (!atomic_load(&waking)) clock_sleep(NS_PER_MS);
    gsync_group_destroy(self->group);
    self->group = NULL;
    atomic_store(&destroyed, true);
    pthread_join(waiter, NULL);
}

TEST(a_group_can_be_destroyed_while_another_thread_waits_for_its_request) {
    run_ranks((struct ranks){.size = 1}, destroy_under_a_waiter);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(calls_run_in_the_order_that_they_were_made),
        cmocka_unit_test(a_request_proceeds_with_nobody_waiting_for_it),
        cmocka_unit_test(requests_can_be_waited_for_after_their_group_is_destroyed),
        cmocka_unit_test(a_group_can_be_destroyed_while_another_thread_waits_for_its_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
