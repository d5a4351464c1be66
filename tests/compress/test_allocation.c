#include <stdatomic.h>

#include "compress/syncing.h"

static atomic_size_t allocations;

/* The linker sends the library's calls here. */
#define COUNTED(name, parameters, arguments)                   \
    void *__real_##name parameters, *__wrap_##name parameters; \
    void *__wrap_##name parameters {                           \
        atomic_fetch_add(&allocations, 1);                     \
        return __real_##name arguments;                        \
    }
COUNTED(malloc, (size_t bytes), (bytes))
COUNTED(calloc, (size_t count, size_t size), (count, size))
COUNTED(realloc, (void *memory, size_t bytes), (memory, bytes))
COUNTED(aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))

/* In the first step the group opens its connections, if it has any. */
static void count_allocations(struct rank *self) {
    FOR_EACH_COMPRESSOR(row) {
        struct syncer syncer = syncer_open(self->group, setting_of(row), 20000, GSYNC_F32, 4096);
        CHECK(allocations > 0);
        if (row == COMPRESSORS && self->config.transport == GSYNC_TRANSPORT_TCP)
            CHECK_OK(syncer_step(&syncer, GSYNC_AVG));
        size_t before = allocations;
        for (int step = 0; step < 5; step++) {
            syncer_fill(&syncer, 10 * step + self->rank);
            CHECK_OK(syncer_step(&syncer, GSYNC_AVG));
        }
        CHECK(allocations == before);
        syncer_close(&syncer);
    }
}

TEST(a_step_allocates_nothing) {
    run_ranks((struct ranks){.size = 3}, count_allocations);
    run_ranks((struct ranks){.size = 3, .config.transport = GSYNC_TRANSPORT_TCP}, count_allocations);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_step_allocates_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
