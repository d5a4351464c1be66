/* A backend written outside the library, on threads and a barrier, that can be told to fail. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "optimizer/trainer.h"

enum { RANKS = 3 };

static const int64_t ONE = 1;

static pthread_barrier_t meeting;
static const void *offered[RANKS];

struct member {
    int rank;
    int calls, failing_call; /* that call does its work, and then reports a failure */
};

static gsync_status finish(struct member *member) {
    pthread_barrier_wait(&meeting);
    return ++member->calls == member->failing_call ? GSYNC_ERR_TIMEOUT : GSYNC_OK;
}

static int offer(void *member, const void *data) {
    offered[((struct member *)member)->rank] = data;
    pthread_barrier_wait(&meeting);
    return ((struct member *)member)->rank;
}

static int own_rank(void *member) { return ((struct member *)member)->rank; }

static int own_size(void *member) { return member ? RANKS : 0; }

static gsync_status own_barrier(void *member) { return finish(member); }

static gsync_status own_allreduce(void *member, void *buffer, size_t count, gsync_dtype dtype) {
    CHECK(dtype == GSYNC_F32 && count == 1);
    offer(member, buffer);
    float sum = 0;
    for (int rank = 0; rank < RANKS; rank++) sum += *(const float *)offered[rank];
    pthread_barrier_wait(&meeting);
    *(float *)buffer = sum;
    return finish(member);
}

static gsync_status own_broadcast(void *member, void *buffer, size_t bytes, int root) {
    if (offer(member, buffer) != root) memcpy(buffer, offered[root], bytes);
    return finish(member);
}

static gsync_status own_gather(void *member, const void *send, void *recv, size_t bytes, int root) {
    bool is_root = offer(member, send) == root;
    for (size_t rank = 0; is_root && rank < RANKS; rank++)
        memcpy((char *)recv + rank * bytes, offered[rank], bytes);
    return finish(member);
}

static gsync_status own_scatter(void *member, const void *send, void *recv, size_t bytes, int root) {
    size_t rank = (size_t)offer(member, send);
    memcpy(recv, (const char *)offered[root] + rank * bytes, bytes);
    return finish(member);
}

static gsync_optimizer *optimizer_of(struct member *member) {
    gsync_optimizer_backend backend = {sizeof backend, member,     own_rank,    own_size,    own_allreduce,
                                       own_broadcast,  own_gather, own_scatter, own_barrier, NULL};
    gsync_optimizer *optimizer = NULL;
    CHECK_OK(gsync_optimizer_create(&backend, NULL, &optimizer));
    return optimizer;
}

static void run_members(void (*body)(struct rank *self)) {
    assert_int_equal(pthread_barrier_init(&meeting, NULL, RANKS), 0);
    run_ranks((struct ranks){.size = RANKS, .threads = true, .no_group = true}, body);
    pthread_barrier_destroy(&meeting);
}

/* The calls of a sync, once the ranks have compared their tensors. */
enum { ALLREDUCE = 1, GATHER, BROADCAST, BARRIER };

static void fail_everywhere(struct rank *self) {
    struct member member = {.rank = self->rank};
    gsync_optimizer *optimizer = optimizer_of(&member);
    static const char *const NAMES[] = {"", "allreduce failed: timeout", "gather", "broadcast", "barrier"};
    for (int call = 0; call <= BARRIER; call++) {
        float value = (float)(call + self->rank);
        gsync_tensor tensor = floats(&value, &ONE);
        CHECK_OK(gsync_optimizer_accumulate(optimizer, &tensor, 1));
        value = -1;
        member.failing_call = member.calls + call;
        if (call)
            CHECK_ERROR(gsync_optimizer_sync(optimizer, &tensor, 1, NULL), GSYNC_ERR_TIMEOUT, NAMES[call]);
        CHECK(value == -1 && gsync_optimizer_should_sync(optimizer));
        gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
        CHECK_OK(gsync_optimizer_sync(optimizer, &tensor, 1, &result));
        CHECK(value == (float)(call + 1) && result.step == (uint64_t)call + 1 && result.weight == RANKS);
    }
    gsync_optimizer_destroy(optimizer);
}

TEST(a_sync_that_fails_in_any_call_keeps_what_was_accumulated) { run_members(fail_everywhere); }

static void fail_in_the_barrier(struct rank *self) {
    struct member member = {.rank = self->rank};
    gsync_optimizer *optimizer = optimizer_of(&member);
    for (int failing = 0; failing < 1 << RANKS; failing++) {
        bool fails = failing >> self->rank & 1, all_fail = failing == (1 << RANKS) - 1, committed;
        float value = (float)(failing + self->rank);
        gsync_tensor tensor = floats(&value, &ONE);
        gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
        CHECK_OK(gsync_optimizer_accumulate(optimizer, &tensor, 1));
        /* A move has the ranks compare their tensors again, which takes two calls. */
        member.failing_call = fails ? member.calls + 2 + BARRIER : 0;
        CHECK((gsync_optimizer_sync(optimizer, &tensor, 1, &result) != GSYNC_OK) == fails);
        if (fails)
            CHECK_ERROR(gsync_optimizer_accumulate(optimizer, &tensor, 1), GSYNC_ERR_STATE,
                        "may have committed");
        CHECK_OK(gsync_optimizer_move(optimizer, NULL, &committed));
        CHECK(committed == (fails && !all_fail));
        int calls = member.calls;
        if (fails) CHECK_OK(gsync_optimizer_sync(optimizer, &tensor, 1, &result));
        CHECK((member.calls > calls) == all_fail);
        CHECK(value == (float)(failing + 1) && result.step == (uint64_t)failing + 1 &&
              !gsync_optimizer_should_sync(optimizer));
    }
    gsync_optimizer_destroy(optimizer);
}

TEST(a_step_counts_on_all_ranks_if_it_committed_on_any) { run_members(fail_in_the_barrier); }

static void checkpoint_through_the_table(struct rank *self) {
    struct member member = {.rank = self->rank};
    gsync_optimizer *first = optimizer_of(&member), *second = optimizer_of(&member);
    float value = (float)self->rank;
    gsync_tensor tensor = floats(&value, &ONE);
    CHECK_OK(gsync_optimizer_accumulate_weighted(first, &tensor, 1, self->rank == 2 ? 2 : 1));
    CHECK_OK(gsync_optimizer_save_file(first, "backend.state"));
    CHECK_OK(gsync_optimizer_load_file(second, "backend.state"));
    CHECK_OK(gsync_optimizer_sync(second, &tensor, 1, NULL));
    CHECK(value == 1.25f);
    if (self->rank == 0) unlink("backend.state");
    gsync_optimizer_destroy(first);
    gsync_optimizer_destroy(second);
}

TEST(a_checkpoint_uses_the_backends_gather_and_scatter) { run_members(checkpoint_through_the_table); }

TEST(the_single_process_backend_needs_no_group) {
    gsync_optimizer_backend backend = GSYNC_INIT(gsync_optimizer_backend);
    gsync_optimizer *optimizer;
    assert_error(gsync_optimizer_create(&backend, NULL, &optimizer), GSYNC_ERR_ARGUMENT, "rank is NULL");
    assert_ok(gsync_optimizer_backend_single(&backend));
    assert_ok(gsync_optimizer_create(&backend, &OPTIONS(2, 100), &optimizer));
    gsync_optimizer_config config = GSYNC_INIT(gsync_optimizer_config);
    assert_ok(gsync_optimizer_get_config(optimizer, &config));
    assert_true(config.accumulation_steps == 2 && config.clip_norm == 100);
    double value = 0;
    gsync_tensor scalar;
    assert_ok(gsync_tensor_wrap(&value, GSYNC_F64, 0, NULL, &scalar));
    for (int k = 1; !gsync_optimizer_should_sync(optimizer); k++) {
        value = k + 0x1p-40;
        assert_ok(gsync_optimizer_accumulate(optimizer, &scalar, 1));
    }
    assert_ok(gsync_optimizer_sync(optimizer, &scalar, 1, NULL));
    assert_true(value == 1.5 + 0x1p-40);
    gsync_optimizer_destroy(optimizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sync_that_fails_in_any_call_keeps_what_was_accumulated),
        cmocka_unit_test(a_step_counts_on_all_ranks_if_it_committed_on_any),
        cmocka_unit_test(a_checkpoint_uses_the_backends_gather_and_scatter),
        cmocka_unit_test(the_single_process_backend_needs_no_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
