#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include "support/ranks.h"

static const size_t COUNT = ((size_t)1 << 31) + 4099;

static void reduce_past_int32(struct rank *self) {
    uint8_t *bytes = mmap(NULL, COUNT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(bytes != MAP_FAILED);
    madvise(bytes, COUNT, MADV_HUGEPAGE);
    enum { STRIDE = 4093 };
    for (size_t i = COUNT - 1; i >= STRIDE; i -= STRIDE) bytes[i] = (uint8_t)(i + self->rank);
    CHECK_OK(gsync_allreduce(self->group, bytes, bytes, COUNT, GSYNC_U8, GSYNC_SUM));
    for (size_t i = COUNT - 1; i >= STRIDE; i -= STRIDE)
        CHECK(bytes[i] == (uint8_t)(2 * i + 1) && bytes[i - 1] == 0);
}

TEST(more_than_two_to_the_31_elements_are_reduced) {
    struct sysinfo machine;
    if (sysinfo(&machine) != 0 || (uint64_t)machine.totalram * machine.mem_unit < 3 * COUNT) {
        print_message("skipped: needs 6 GiB of memory\n");
        exit(EXIT_SKIPPED);
    }
    run_ranks((struct ranks){.size = 2}, reduce_past_int32);
    run_ranks((struct ranks){.size = 2, .config.transport = GSYNC_TRANSPORT_TCP}, reduce_past_int32);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(more_than_two_to_the_31_elements_are_reduced),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
