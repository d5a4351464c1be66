/* Builds the table of the instruction set whose primitives are in scope. The includer defines ISA, its
 * name, and NARROWER, the set that finishes its arrays. */
#include "kernels/template/reduce.h"

#define QUOTED(name) #name
#define QUOTE(name) QUOTED(name)

const struct isa JOIN(isa, ISA) = {
    .name = QUOTE(ISA),
    .vector_bytes = VECTOR_BYTES,
    .narrower = NARROWER,
    .reduce = REDUCE_KERNELS,
};
