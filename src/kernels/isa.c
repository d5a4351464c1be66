/* Run-time CPU dispatch: chooses the instruction set whose table of kernels the process uses. */
#include "kernels/isa.h"

#include <string.h>

#include "base/error.h"
#include "base/settings.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

const struct isa *_Atomic isa_in_use = &isa_scalar, *_Atomic isa_for_plain_types = &isa_scalar;

const struct isa *isa_best(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    /* Not every compiler's __builtin_cpu_supports knows F16C. */
    unsigned a, b, c, d;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    if (!f16c || !__builtin_cpu_supports("avx2")) return &isa_scalar;
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq");
    return avx512 ? &isa_avx512 : &isa_avx2;
#elif defined(__aarch64__)
    return &isa_neon;
#else
    return &isa_scalar;
#endif
}

/* The choice is made when the library loads, so that no kernel call has to check whether it has been made. */
__attribute__((constructor)) static void use_best(void) {
    const struct isa *best = isa_best();
    isa_use(best);
#if defined(__x86_64__)
    /* Intel's first cores with AVX-512 lower their clock while they use it. There it pays only for kernels
     * that are not bound by memory, such as those for 16-bit floats. */
    if (best == &isa_avx512 && (__builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake")))
        isa_for_plain_types = best->narrower;
#endif
}

gsync_status kernels_init(void) {
    int64_t choice;
    TRY(setting_number(SETTING_ISA, &choice));
    if (choice == 0) return GSYNC_OK;
    const char *name = setting_get(SETTING_ISA)->choices[choice];
    for (const struct isa *isa = isa_best(); isa; isa = isa->narrower) {
        if (strcmp(isa->name, name) != 0) continue;
        isa_use(isa);
        return GSYNC_OK;
    }
    return FAIL(GSYNC_ERR_UNSUPPORTED, "GRADSYNC_ISA=\"%s\": this CPU lacks it; its best is %s", name,
                isa_best()->name);
}

const char *kernels_isa_name(void) { return isa_current()->name; }

const struct block_kernels *block_kernels(enum block_format format) { return &isa_current()->blocks[format]; }
