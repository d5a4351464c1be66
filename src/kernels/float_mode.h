/* Sets the floating-point control register (MXCSR or FPCR) around a kernel, so that results are
 * deterministic. Kernels round to nearest, keep subnormals and never trap, whatever the calling thread has
 * set. This matters because a library built with -ffast-math can turn on flush-to-zero for a whole
 * process, on one rank and not another.
 *
 * Compilers move arithmetic across these calls, but not loads and stores, so the code between them must
 * take its operands from memory and leave its results there. */
#ifndef KERNELS_FLOAT_MODE_H
#define KERNELS_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)
typedef uint32_t float_mode;
enum { FLOAT_MODE_STANDARD = 0x1f80, FLOAT_MODE_FLAGS = 0x3f };

static inline float_mode float_mode_get(void) { return __builtin_ia32_stmxcsr(); }
static inline void float_mode_set(float_mode mode) {
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}
#elif defined(__aarch64__)
typedef uint64_t float_mode;
enum { FLOAT_MODE_STANDARD = 0, FLOAT_MODE_FLAGS = 0 };

static inline float_mode float_mode_get(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void float_mode_set(float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#error "gradsync supports x86-64 and AArch64"
#endif

static inline bool float_mode_is_standard(float_mode mode) {
    return __builtin_expect((mode & ~(float_mode)FLOAT_MODE_FLAGS) == FLOAT_MODE_STANDARD, 1);
}

/* Returns the caller's mode, for float_mode_leave. */
static inline float_mode float_mode_enter(void) {
    float_mode callers = float_mode_get();
    if (!float_mode_is_standard(callers)) float_mode_set(FLOAT_MODE_STANDARD);
    return callers;
}

static inline void float_mode_leave(float_mode callers) {
    if (!float_mode_is_standard(callers)) float_mode_set(callers);
}

#endif
