/* The 161 gradient tensors of ResNet-50, 25,557,032 floats, and how a step on them is timed. */
#ifndef REDUCER_RESNET50_H
#define REDUCER_RESNET50_H

#include <stddef.h>
#include <stdint.h>

enum { TENSORS = 161 };

struct gradients {
    int rank, world;
    double (*largest)(double value); /* over all ranks */
    size_t total;
    struct gradient {
        int dimensions;
        int64_t shape[4];
        size_t count;
        float *values;
    } list[TENSORS];
};

/* In the order of the forward pass, each in an allocation of its own. */
void gradients_allocate(struct gradients *gradients);

/* Writes one tensor, as a backward pass does. */
void gradient_write(const struct gradients *gradients, int tensor);

/* Ends the program unless every element is the sum over ranks, over `divisor`. */
void gradients_verify(const struct gradients *gradients, int divisor);

double seconds_now(void);
double median(double *values, int count);

/* Before every step each rank rewrites its gradients, and the ranks meet; neither is timed. Rank 0 prints
 * "NAME MILLISECONDS", the slowest rank's median. */
void time_steps(const char *name, const struct gradients *gradients, void (*step)(void), int divisor);

#endif
