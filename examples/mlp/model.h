/* A multilayer perceptron with ReLU units, on OpenBLAS. It knows nothing of other ranks. */
#ifndef MLP_MODEL_H
#define MLP_MODEL_H

#include "common/dataset.h"

enum { LAYERS = 3, MODEL_BATCH_MAX = 200 };

/* Weights and gradients are flat arrays of this many floats: each layer's matrix, then its biases. */
size_t model_size(void);

/* Random starting weights, the same on every rank and in every run. */
void model_init(float *weights);

/* Writes the gradient of the mean loss over `count` pictures, from 1 to MODEL_BATCH_MAX, and returns
 * that loss. */
double model_gradients(const float *weights, const struct dataset *data, const uint32_t *pictures, int count,
                       float *gradients);

/* The fraction of `data` that is classified rightly. */
double model_accuracy(const float *weights, const struct dataset *data);

#endif
