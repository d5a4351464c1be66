#include "kernels/codec.h"

#include "kernels/isa.h"

void kernel_encode(enum block_format format, const float *values, size_t block_count, float weight,
                   void *blocks, float *errors) {
    isa_current()->blocks[format].encode(values, block_count, weight, blocks, errors);
}

void kernel_decode(enum block_format format, const void *blocks, size_t block_count, bool add,
                   float *values) {
    isa_current()->blocks[format].decode(blocks, block_count, add, values);
}

float kernel_largest(enum block_format format, const void *blocks, size_t block_count) {
    return isa_current()->blocks[format].largest(blocks, block_count);
}
