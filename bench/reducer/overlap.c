/* How much of the transfer of ResNet-50's gradients hides behind a backward pass that takes as long.
 *
 * The backward pass multiplies matrices, a fixed number for each element of a tensor, and then writes the
 * tensor. Three steps take turns: the computation alone, the transfer alone, and both, with each tensor
 * marked as it is written. What is hidden is what the third saves over the sum of the other two, so the
 * processor time that the transfer takes from the computation counts against it. */
#include <stdbool.h>
#include <stdio.h>

#include "ours.h"

enum { SIDE = 48, ROUNDS = 5 };

static const double GOAL = 0.7;

static gsync_reducer *reducer;
static double products_per_element;
static float left[SIDE][SIDE], right[SIDE][SIDE], product[SIDE][SIDE];

static void multiply(void) {
    for (int i = 0; i < SIDE; i++)
        for (int k = 0; k < SIDE; k++)
            for (int j = 0; j < SIDE; j++) product[i][j] += left[i][k] * right[k][j];
    __asm__ volatile("" : : "r"(left), "r"(right), "r"(product) : "memory");
}

static double time_step(bool computes, bool transfers) {
    gradients.largest(0);
    double begin = seconds_now(), owed = 0;
    for (int t = TENSORS - 1; t >= 0; t--) {
        if (computes) {
            owed += products_per_element * (double)gradients.list[t].count;
            long products = (long)owed;
            owed -= (double)products;
            while (products--) multiply();
            gradient_write(&gradients, t);
        }
        if (transfers) check(gsync_reducer_mark_ready(reducer, (size_t)t, NULL));
    }
    if (transfers) check(gsync_reducer_synchronize_all(reducer));
    return gradients.largest(seconds_now() - begin);
}

static void match_computation_to_transfer(void) {
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++) left[i][j] = right[j][i] = (float)((i + j) % 3 - 1);
    products_per_element = 1e-4;
    time_step(true, true);
    double transfer = time_step(false, true);
    for (int i = 0; i < 2; i++) products_per_element *= transfer / time_step(true, false);
}

int main(void) {
    start();
    reducer = create_reducer(GSYNC_STRATEGY_ALLREDUCE);
    match_computation_to_transfer();
    double times[3][ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        for (int way = 0; way < 3; way++) times[way][round] = time_step(way != 1, way != 0);
    gradients_verify(&gradients, gradients.world);

    double computation = median(times[0], ROUNDS), transfer = median(times[1], ROUNDS),
           both = median(times[2], ROUNDS);
    double hidden = (computation + transfer - both) / transfer;
    if (gradients.rank == 0)
        printf("computation %.0f ms, transfer %.0f ms, overlapped %.0f ms\n"
               "%.0f%% of the transfer is hidden (goal %.0f%%): %s\n",
               computation * 1e3, transfer * 1e3, both * 1e3, hidden * 100, GOAL * 100,
               hidden >= GOAL ? "met" : "MISSED");
    fflush(stdout);
    gradients.largest(0);
    gsync_reducer_destroy(reducer);
    gsync_group_destroy(group);
    return hidden < GOAL;
}
