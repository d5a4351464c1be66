/* An instruction set is a table of kernels. Each isa_*.c defines a few primitives and then includes the
 * templates, so all sets run the same arithmetic. */
#ifndef KERNELS_ISA_H
#define KERNELS_ISA_H

#include <stdatomic.h>

#include "base/types.h"
#include "kernels/reduce.h"

enum { FAN_IN_MAX = 8 };

struct isa {
    const char *name;
    size_t vector_bytes;
    const struct isa *narrower; /* takes what does not fill a vector; NULL for the scalar set */

    /* Reduces whole vectors from element `first` on, and returns where it stopped. Takes at most
     * FAN_IN_MAX inputs, and does not divide integers. */
    size_t (*reduce[DTYPE_COUNT])(const struct reduction *reduction, size_t first, size_t end);
};

extern const struct isa isa_scalar, isa_avx2, isa_avx512, isa_neon;

/* The tables are constant, so this needs no ordering. */
extern const struct isa *_Atomic isa_in_use __attribute__((visibility("hidden")));

static inline const struct isa *isa_current(void) {
    return atomic_load_explicit(&isa_in_use, memory_order_relaxed);
}

/* The widest set that this CPU has. It also has every narrower one. */
const struct isa *isa_best(void);

#endif
