/* Memory that the kernel cannot read or write for a TCP transfer is the fault of the rank that passed it. */
#include <sys/mman.h>

#include "support/ranks.h"

enum { BYTES = 1 << 20, SHRINKS_MAX = 3 };

enum bad_call { BAD_SEND, BAD_RECV, BAD_BROADCAST, BAD_CALLS };

/* Rank 0 sends and rank 1 receives. */
static gsync_status transfer(gsync_group *group, enum bad_call call, void *buffer) {
    if (call == BAD_BROADCAST) return gsync_broadcast(group, buffer, BYTES, GSYNC_U8, 0);
    gsync_status status = gsync_rank(group) == 0 ? gsync_send(group, buffer, BYTES, GSYNC_U8, 1, 0)
                                                 : gsync_recv(group, buffer, BYTES, GSYNC_U8, 0, 0, NULL);
    return status == GSYNC_OK ? gsync_barrier(group) : status;
}

/* This is the shrink loop of the manual, which never ends if the error blames a peer. */
static void pass_a_bad_buffer(struct rank *self) {
    enum bad_call call = *(const enum bad_call *)self->context;
    int culprit = call == BAD_SEND ? 0 : 1;
    void *buffer = mmap(NULL, BYTES, self->rank == culprit ? PROT_NONE : PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(buffer != MAP_FAILED);
    gsync_status status;
    for (int shrinks = 0; (status = transfer(self->group, call, buffer)) == GSYNC_ERR_PEER; shrinks++) {
        gsync_group *survivors;
        CHECK(shrinks < SHRINKS_MAX);
        CHECK_OK(gsync_group_shrink(self->group, &survivors));
        gsync_group_destroy(self->group);
        self->group = survivors;
    }
    CHECK_ERROR(status, GSYNC_ERR_ARGUMENT,
                culprit == 0 ? "the buffer that rank 0 sends from cannot be read"
                             : "the buffer that rank 1 receives into cannot be written");
    CHECK(self->rank == culprit || gsync_last_error_rank() == culprit);
    meet_outside(self);
}

TEST(a_bad_buffer_ends_the_shrink_loop_and_is_named_on_all_ranks) {
    for (enum bad_call call = 0; call < BAD_CALLS; call++)
        run_ranks((struct ranks){.size = 2, .config.transport = GSYNC_TRANSPORT_TCP, .context = &call},
                  pass_a_bad_buffer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_buffer_ends_the_shrink_loop_and_is_named_on_all_ranks)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
