/* This program replaces the allocator's entry points to count the calls, so it cannot run under a sanitizer.
 */
#include <stdatomic.h>
#include <stdlib.h>

#include "reducer/model.h"

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t nmemb, size_t size);
void *__libc_realloc(void *ptr, size_t size);

static atomic_long allocations;

void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t nmemb, size_t size) {
    allocations++;
    return __libc_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size) {
    allocations++;
    return __libc_realloc(ptr, size);
}

static void count_allocations(struct rank *self) {
    const gsync_reducer_config configs[] = {
        {.strategy = GSYNC_STRATEGY_ALLREDUCE},
        {.strategy = GSYNC_STRATEGY_ALLGATHER},
        {.strategy = GSYNC_STRATEGY_REDUCE_SCATTER},
        {.async_updates = true, .bucket_bytes = 4096},
        {.compression = "int8"},
        {.compression = "topk:0.05", .dense_below = 100},
    };
    struct model *model = model_create(16, MIXED_TYPES, 31, 2);
    for (size_t c = 0; c < sizeof configs / sizeof *configs; c++) {
        gsync_reducer *reducer = reducer_for(self, configs[c], model->elements);
        long before = 0;
        for (int step = 0; step < 4; step++) {
            /* The group maps a peer's buffer when it first meets it. */
            if (step == 1) before = allocations;
            model_fill(model, self->rank, step);
            CHECK_OK(gsync_reducer_sync_tensors(reducer, model->tensors, model->count));
            for (size_t t = 0; t < model->count; t++) CHECK_OK(gsync_reducer_mark_ready(reducer, t, NULL));
            CHECK_OK(gsync_reducer_synchronize_all(reducer));
        }
        CHECK(allocations == before);
        gsync_reducer_destroy(reducer);
    }
    model_destroy(model);
}

TEST(no_step_allocates) { run_ranks((struct ranks){.size = 2}, count_allocations); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_step_allocates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
