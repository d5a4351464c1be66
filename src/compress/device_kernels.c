/* The kernels of device.kernel, as source text for OpenCL and CUDA, and compiled here for the host device. */
#include "compress/device.h"

#include "kernels/codec.h"

#define ENTRY_LINKAGE static
#include "device/dialect.kernel"
#include "device/numbers.kernel"

#include "compress/device.kernel"

_Static_assert((int)BLOCK_ELEMENTS == BLOCK_COUNT && INT8_BYTES == sizeof(struct int8_block) &&
                   (int)DIGIT_VALUES == DIGITS,
               "device.kernel follows the headers");

ENTRY(correct) { ENTER(correct, POINTER(0), POINTER(1), SCALAR(u32, 2)); }
ENTRY(encode_bf16) { ENTER(encode_bf16, POINTER(0), POINTER(1), SCALAR(u32, 2), POINTER(3)); }
ENTRY(encode_int8) { ENTER(encode_int8, POINTER(0), POINTER(1), SCALAR(u32, 2), POINTER(3)); }
ENTRY(decode_bf16) { ENTER(decode_bf16, POINTER(0), SCALAR(u32, 1), POINTER(2)); }
ENTRY(decode_int8) { ENTER(decode_int8, POINTER(0), SCALAR(u32, 1), POINTER(2)); }
ENTRY(keep) { ENTER(keep, POINTER(0), POINTER(1), POINTER(2), SCALAR(u32, 3)); }
ENTRY(scatter) { ENTER(scatter, POINTER(0), SCALAR(u32, 1), POINTER(2), POINTER(3)); }
ENTRY(flush) { ENTER(flush, POINTER(0), POINTER(1), SCALAR(u32, 2), POINTER(3)); }
ENTRY(restore) { ENTER(restore, POINTER(0), POINTER(1)); }
ENTRY(histogram) { ENTER(histogram, POINTER(0), POINTER(1), SCALAR(u32, 2), SCALAR(u64, 3), SCALAR(u32, 4)); }
ENTRY(count_selected) { ENTER(count_selected, POINTER(0), POINTER(1), SCALAR(u32, 2), SCALAR(u64, 3)); }
ENTRY(compact) {
    ENTER(compact, POINTER(0), POINTER(1), SCALAR(u32, 2), SCALAR(u64, 3), SCALAR(u32, 4), SCALAR(u32, 5),
          POINTER(6), POINTER(7));
}

static const char SOURCE[] = {
#include "numbers.kernel.inc"

#include "device.kernel.inc"
    0};

const struct builtin COMPRESSION_KERNELS = {
    SOURCE, (host_entry *const[]){entry_correct, entry_encode_bf16, entry_encode_int8, entry_decode_bf16,
                                  entry_decode_int8, entry_keep, entry_scatter, entry_flush, entry_restore,
                                  entry_histogram, entry_count_selected, entry_compact}};
