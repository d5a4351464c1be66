/* Runs a suite once on each instruction set that this CPU has, or only on the one that is emulated. */
#ifndef KERNELS_EVERY_ISA_H
#define KERNELS_EVERY_ISA_H

#include "kernels/isa.h"
#include "support/test.h"

extern const struct isa isa_emulated __attribute__((weak));

static inline int run_on_every_isa(const struct CMUnitTest *tests, size_t count) {
    int failures = 0;
    for (const struct isa *isa = &isa_emulated ? &isa_emulated : isa_best(); isa; isa = isa->narrower) {
        isa_use(isa);
        print_message("instruction set: %s\n", isa->name);
        failures += _cmocka_run_group_tests(isa->name, tests, count, NULL, NULL);
        if (isa == &isa_emulated) break;
    }
    return failures != 0;
}

#endif
