/* This file includes builtin.kernel twice: as C for the host backend, and as text that OpenCL and CUDA
 * compile at run time. */
#include "coordinator/coordinator.h"

#define ENTRY_LINKAGE static
#include "device/dialect.kernel"
#include "device/numbers.kernel"

#include "coordinator/builtin.kernel"

ENTRY(map) { ENTER(map, POINTER(0), POINTER(1), POINTER(2), SCALAR(u64, 3), SCALAR(u32, 4), SCALAR(u32, 5)); }

ENTRY(fold) {
    ENTER(fold, POINTER(0), POINTER(1), POINTER(2), SCALAR(u32, 3), SCALAR(u32, 4), SCALAR(u32, 5),
          SCALAR(u32, 6));
}

static const char SOURCE[] = {
#include "numbers.kernel.inc"

#include "builtin.kernel.inc"
    0};

const struct builtin COORDINATOR_KERNELS = {SOURCE, (host_entry *const[]){entry_map, entry_fold}};
