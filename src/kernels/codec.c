#include "kernels/codec.h"

#include "kernels/isa.h"

void kernel_encode(enum codec codec, const float *values, size_t block_count, float weight, void *blocks,
                   float *errors) {
    isa_current()->encode[codec](values, block_count, weight, blocks, errors);
}

void kernel_decode(enum codec codec, const void *blocks, size_t block_count, bool add, float *values) {
    isa_current()->decode[codec](blocks, block_count, add, values);
}

float kernel_largest(enum codec codec, const void *blocks, size_t block_count) {
    return isa_current()->largest[codec](blocks, block_count);
}
