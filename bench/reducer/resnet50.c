#include "resnet50.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WARM_STEPS = 2, TIMED_STEPS = 9, ELEMENTS = 25557032 };

static struct gradient *add_layer(struct gradient *next, int outputs, int inputs, int kernel) {
    *next++ = (struct gradient){4, {outputs, inputs, kernel, kernel}, 0, NULL};
    for (int i = 0; i < 2; i++) *next++ = (struct gradient){1, {outputs}, 0, NULL}; /* of its batch norm */
    return next;
}

static void list_shapes(struct gradient *next) {
    static const int BLOCKS[] = {3, 4, 6, 3};
    int inputs = 64;
    next = add_layer(next, inputs, 3, 7);
    for (int stage = 0, width = 64; stage < 4; stage++, width *= 2)
        for (int block = 0; block < BLOCKS[stage]; block++, inputs = 4 * width) {
            next = add_layer(next, width, inputs, 1);
            next = add_layer(next, width, width, 3);
            next = add_layer(next, 4 * width, width, 1);
            if (block == 0) next = add_layer(next, 4 * width, inputs, 1);
        }
    *next++ = (struct gradient){2, {1000, inputs}, 0, NULL};
    *next = (struct gradient){1, {1000}, 0, NULL};
}

void gradients_allocate(struct gradients *gradients) {
    list_shapes(gradients->list);
    for (struct gradient *each = gradients->list; each < gradients->list + TENSORS; each++) {
        each->count = 1;
        for (int d = 0; d < each->dimensions; d++) each->count *= (size_t)each->shape[d];
        each->values = aligned_alloc(32, each->count * sizeof *each->values);
        if (!each->values) errx(1, "out of memory");
        gradients->total += each->count;
    }
    if (gradients->total != ELEMENTS)
        errx(1, "the model has %zu elements, not %d", gradients->total, ELEMENTS);
}

/* Small integers, so that sums are exact in any order. */
static int value(int rank, int tensor, size_t index) { return rank + tensor + (int)(index & 1023); }

void gradient_write(const struct gradients *gradients, int tensor) {
    const struct gradient *each = &gradients->list[tensor];
    for (size_t i = 0; i < each->count; i++) each->values[i] = (float)value(gradients->rank, tensor, i);
}

void gradients_verify(const struct gradients *gradients, int divisor) {
    int world = gradients->world;
    for (int t = 0; t < TENSORS; t++)
        for (size_t i = 0; i < gradients->list[t].count; i++) {
            int sum = world * (world - 1) / 2 + world * value(0, t, i);
            if (gradients->list[t].values[i] != (float)sum / (float)divisor)
                errx(1, "element %zu of tensor %d is wrong", i, t);
        }
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, compare);
    return values[count / 2];
}

void time_steps(const char *name, const struct gradients *gradients, void (*step)(void), int divisor) {
    double times[WARM_STEPS + TIMED_STEPS];
    for (int i = 0; i < WARM_STEPS + TIMED_STEPS; i++) {
        for (int t = TENSORS - 1; t >= 0; t--) gradient_write(gradients, t);
        gradients->largest(0);
        double start = seconds_now();
        step();
        times[i] = seconds_now() - start;
    }
    gradients_verify(gradients, divisor);
    double slowest = gradients->largest(median(times + WARM_STEPS, TIMED_STEPS));
    if (gradients->rank == 0) printf("%s %.3f\n", name, slowest * 1e3);
}
