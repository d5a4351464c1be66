#include <stdlib.h>

#include "kernels/isa.h"
#include "support/test.h"

TEST(the_best_set_is_the_default) {
    unsetenv("GRADSYNC_ISA");
    assert_ok(kernels_init());
    assert_string_equal(kernels_isa_name(), isa_best()->name);
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) assert_non_null(strstr(kernels_isa_name(), "avx"));
#endif
}

TEST(any_set_that_the_cpu_has_can_be_named) {
    for (const struct isa *isa = isa_best(); isa; isa = isa->narrower) {
        setenv("GRADSYNC_ISA", isa->name, 1);
        assert_ok(kernels_init());
        assert_string_equal(kernels_isa_name(), isa->name);
        assert_ptr_equal(isa_for_reducing(GSYNC_F32), isa);
    }
}

TEST(a_set_that_the_cpu_lacks_is_refused) {
    setenv("GRADSYNC_ISA", strcmp(isa_best()->name, "neon") == 0 ? "avx2" : "neon", 1);
    assert_error(kernels_init(), GSYNC_ERR_UNSUPPORTED, "this CPU lacks it");
    setenv("GRADSYNC_ISA", "sse", 1);
    assert_error(kernels_init(), GSYNC_ERR_ARGUMENT, "GRADSYNC_ISA");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_best_set_is_the_default),
        cmocka_unit_test(any_set_that_the_cpu_has_can_be_named),
        cmocka_unit_test(a_set_that_the_cpu_lacks_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
