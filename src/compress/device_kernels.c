/* The kernels of device.h: as text for OpenCL and CUDA, and compiled here for the host. */
#include "compress/device.h"

#define ENTRY_LINKAGE static
#include "device/dialect.kernel"
#include "device/numbers.kernel"

#include "compress/device.kernel"

_Static_assert((int)CODEC_ELEMENTS == BLOCK_COUNT && INT8_BYTES == sizeof(struct int8_block) &&
                   (int)DIGIT_VALUES == DIGITS,
               "device.kernel follows the headers");

ENTRY(correct) { ENTER(correct, POINTER(0), POINTER(1), SCALAR(u32, 2)); }
ENTRY(encode_bf16) { ENTER(encode_bf16, POINTER(0), POINTER(1), SCALAR(u32, 2), POINTER(3)); }
ENTRY(encode_int8) { ENTER(encode_int8, POINTER(0), POINTER(1), SCALAR(u32, 2), POINTER(3)); }
ENTRY(decode) { ENTER(decode, POINTER(0), SCALAR(u32, 1), POINTER(2), SCALAR(u32, 3)); }
ENTRY(keep) { ENTER(keep, POINTER(0), POINTER(1), POINTER(2), SCALAR(u32, 3)); }
ENTRY(scatter) { ENTER(scatter, POINTER(0), SCALAR(u32, 1), POINTER(2), POINTER(3)); }
ENTRY(flush) { ENTER(flush, POINTER(0), POINTER(1), SCALAR(u32, 2), POINTER(3)); }
ENTRY(restore) { ENTER(restore, POINTER(0), POINTER(1)); }
ENTRY(histogram) { ENTER(histogram, POINTER(0), POINTER(1), SCALAR(u32, 2), SCALAR(u64, 3), SCALAR(u32, 4)); }
ENTRY(tally) { ENTER(tally, POINTER(0), POINTER(1), SCALAR(u32, 2), SCALAR(u64, 3)); }
ENTRY(place) {
    ENTER(place, POINTER(0), POINTER(1), SCALAR(u32, 2), SCALAR(u64, 3), SCALAR(u32, 4), SCALAR(u32, 5),
          POINTER(6), POINTER(7));
}

static const char SOURCE[] = {
#include "numbers.kernel.inc"

#include "device.kernel.inc"
    0};

const struct builtin CODEC_KERNELS = {
    SOURCE, (host_entry *const[]){entry_correct, entry_encode_bf16, entry_encode_int8, entry_decode,
                                  entry_keep, entry_scatter, entry_flush, entry_restore, entry_histogram,
                                  entry_tally, entry_place}};
