/* Our side of the NCCL path with several ranks, on host devices and a scripted NCCL: what it is asked, and
 * that nothing waits for it without end. test_collectives.c runs the real one where there are GPUs. */
#include <signal.h>

#include "base/clock.h"
#include "exchange/fixture.h"
#include "exchange/scripted_nccl.h"
#include "exchange/state.h"
#include "support/holdings.h"

enum { NCCL_CONSTANTS(DECLARE_CONSTANT) RANKS = 3, SHORT_MS = 200 };

static float values[4 * RANKS];
static const gsync_memory MEMORY = {values, 0};

static struct node open_with_nccl(gsync_group *group) {
    struct node node = open_node(group, 1, false, OWN_PATH);
    force_path(node.exchange, "nccl");
    return node;
}

static gsync_status sum(const struct node *node) {
    return gsync_exchange_allreduce(node->exchange, &MEMORY, &MEMORY, 4, GSYNC_F32, GSYNC_SUM, NULL);
}

static bool was_asked(const void *send, const void *recv, size_t count, int type, int op_or_root) {
    const struct nccl_record *last = &nccl_script.last;
    return last->send == send && last->recv == recv && last->count == count && last->type == type &&
           last->op_or_root == op_or_root;
}

static void make_every_call(struct rank *self) {
    struct node node = open_with_nccl(self->group);
    int first = getpid();
    CHECK_OK(gsync_broadcast(self->group, &first, 1, GSYNC_I32, 0));
    CHECK(atoi(nccl_script.id.bytes) == first && nccl_script.rank == self->rank &&
          nccl_script.ranks == RANKS);
    float *own = &values[4 * self->rank];
    CHECK_OK(gsync_exchange_broadcast(node.exchange, &MEMORY, 5, GSYNC_F32, 2, NULL));
    CHECK(was_asked(values, values, 5 * sizeof(float), ncclUint8, 2));
    CHECK_OK(gsync_exchange_allreduce(node.exchange, &MEMORY, &MEMORY, 7, GSYNC_BF16, GSYNC_MIN, NULL));
    CHECK(was_asked(values, values, 7, ncclBfloat16, ncclMin));
    CHECK_OK(gsync_exchange_allgather(node.exchange, &MEMORY, &MEMORY, 4, GSYNC_F32, NULL));
    CHECK(was_asked(own, values, 4 * sizeof(float), ncclUint8, 0));
    CHECK_OK(gsync_exchange_reduce_scatter(node.exchange, &MEMORY, &MEMORY, 4, GSYNC_F32, GSYNC_AVG, NULL));
    CHECK(was_asked(values, own, 4, ncclFloat32, ncclAvg));
    CHECK_OK(gsync_exchange_synchronize(node.exchange));
    close_node(&node);
    CHECK(nccl_script.destroyed == 1 && nccl_script.aborted == 0);
}

TEST(ranks_share_one_communicator_and_work_in_place_as_nccl_expects) {
    run_ranks((struct ranks){.size = RANKS}, make_every_call);
}

static void lose_a_rank(struct rank *self) {
    struct node node = open_with_nccl(self->group);
    CHECK_OK(sum(&node));
    meet_outside(self);
    if (self->rank == 1) raise(SIGKILL);
    while (nccl_script.aborted == 0) clock_sleep(NS_PER_MS);
    CHECK_ERROR(gsync_exchange_synchronize(node.exchange), GSYNC_ERR_PEER, "rank 1");
    close_node(&node);
    CHECK(nccl_script.destroyed == 0 && nccl_script.aborted == 1);
}

TEST(a_death_aborts_nccl_while_no_call_is_being_made) {
    run_ranks((struct ranks){.size = RANKS, .killed = 2}, lose_a_rank);
}

static void fail_on_one_rank(struct rank *self) {
    struct node node = open_with_nccl(self->size > 1 ? self->group : NULL);
    meet_outside(self);
    if (self->rank == 0) nccl_script.error = 2;
    else nccl_script.stall_calls = true;
    CHECK_ERROR(sum(&node), GSYNC_ERR_DEVICE, "as scripted");
    CHECK(sum(&node) == (self->size > 1 ? GSYNC_ERR_DEVICE : GSYNC_ERR_STATE));
    close_node(&node);
    CHECK(nccl_script.aborted == 1);
}

TEST(an_error_of_nccl_reaches_every_rank) {
    run_ranks((struct ranks){.size = RANKS}, fail_on_one_rank);
    run_ranks((struct ranks){.size = 1}, fail_on_one_rank);
}

/* The thread that is left inside NCCL must outlive the exchange and its device. */
static void leave_nccl_behind(struct rank *self) {
    gsync_device_destroy(open_device(0)); /* a sanitizer starts a thread of its own with the first of ours */
    struct holdings before = holdings_now();
    struct node node = open_with_nccl(self->group);
    bool in_a_call = *(bool *)self->context;
    CHECK_OK(gsync_group_set_timeout(node.exchange->group, SHORT_MS));
    nccl_script.stall_end = true;
    nccl_script.stall_calls = in_a_call;
    if (in_a_call) CHECK_ERROR(sum(&node), GSYNC_ERR_TIMEOUT, "waiting for NCCL");
    close_node(&node);
    CHECK_ERROR(gsync_group_status(self->group), GSYNC_ERR_TIMEOUT, "NCCL");
    nccl_script.stall_end = false;
    while (holdings_now().threads > before.threads) clock_sleep(NS_PER_MS);
    CHECK(nccl_script.aborted == in_a_call && nccl_script.destroyed == !in_a_call);
}

TEST(an_abort_or_a_destruction_that_blocks_is_left_behind) {
    run_ranks((struct ranks){.size = 1, .context = &(bool){true}}, leave_nccl_behind);
    run_ranks((struct ranks){.size = 1, .context = &(bool){false}}, leave_nccl_behind);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_share_one_communicator_and_work_in_place_as_nccl_expects),
        cmocka_unit_test(a_death_aborts_nccl_while_no_call_is_being_made),
        cmocka_unit_test(an_error_of_nccl_reaches_every_rank),
        cmocka_unit_test(an_abort_or_a_destruction_that_blocks_is_left_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
