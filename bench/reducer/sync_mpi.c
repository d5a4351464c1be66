/* ResNet-50's gradients through an MPI: a call for each tensor, and packed into one buffer of MPI's own.
 * It only sums, so MPI is spared the division that the reducer makes. */
#include <string.h>

#include "../allreduce/library.h"
#include "resnet50.h"

static struct gradients gradients = {.largest = library_largest};
static float *packed;

static void reduce_each(void) {
    for (int t = TENSORS - 1; t >= 0; t--)
        library_allreduce(gradients.list[t].values, gradients.list[t].count);
}

static void reduce_packed(void) {
    const struct gradient *list = gradients.list;
    for (size_t t = 0, at = 0; t < TENSORS; at += list[t++].count)
        memcpy(packed + at, list[t].values, list[t].count * sizeof *packed);
    library_allreduce(packed, gradients.total);
    for (size_t t = 0, at = 0; t < TENSORS; at += list[t++].count)
        memcpy(list[t].values, packed + at, list[t].count * sizeof *packed);
}

int main(void) {
    library_start(&gradients.rank, &gradients.world);
    gradients_allocate(&gradients);
    packed = library_alloc(gradients.total * sizeof *packed);
    time_steps("each", &gradients, reduce_each, 1);
    time_steps("packed", &gradients, reduce_packed, 1);
    library_free(packed);
    library_stop();
    return 0;
}
