#include <sys/mman.h>

#include "support/test.h"

/* Pages that are only read cost no memory. */
TEST(top_k_reaches_the_last_index_that_int32_allows) {
    size_t count = INT32_MAX, bytes = count * sizeof(uint16_t);
    uint16_t *values =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(values != MAP_FAILED);
    madvise(values, bytes, MADV_HUGEPAGE);
    values[1 << 30] = 0xc000;
    values[count - 1] = 0x3c00;
    uint16_t largest[3];
    int32_t indices[3];
    assert_ok(gsync_topk(values, count, GSYNC_F16, 3, largest, indices));
    assert_memory_equal(indices, ((int32_t[]){0, 1 << 30, INT32_MAX - 1}), sizeof indices);
    assert_memory_equal(largest, ((uint16_t[]){0, 0xc000, 0x3c00}), sizeof largest);
    munmap(values, bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(top_k_reaches_the_last_index_that_int32_allows)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
