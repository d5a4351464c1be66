/* Runs a suite once on each instruction set that can run here. */
#ifndef KERNELS_EVERY_ISA_H
#define KERNELS_EVERY_ISA_H

#include "kernels/isa.h"
#include "support/test.h"

static inline int run_on_every_isa(const struct CMUnitTest *tests, size_t count) {
#ifdef EMULATED_ISA
    const struct isa *first = &EMULATED_ISA, *end = first->narrower;
#else
    const struct isa *first = isa_best(), *end = NULL;
#endif
    int failures = 0;
    for (const struct isa *isa = first; isa != end; isa = isa->narrower) {
        isa_in_use = isa;
        print_message("instruction set: %s\n", isa->name);
        failures += _cmocka_run_group_tests(isa->name, tests, count, NULL, NULL);
    }
    return failures != 0;
}

#endif
