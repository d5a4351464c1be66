#include "model.h"

#include <cblas.h>
#include <math.h>
#include <string.h>

static const int WIDTHS[LAYERS + 1] = {IMAGE_PIXELS, 256, 128, CLASSES};

/* One row for each picture of a batch. activations[0] is the input, and errors[l] the gradient of the loss
 * with respect to activations[l]. */
static float activations[LAYERS + 1][MODEL_BATCH_MAX * IMAGE_PIXELS];
static float errors[LAYERS + 1][MODEL_BATCH_MAX * IMAGE_PIXELS];

static size_t layer_start(int layer) {
    size_t start = 0;
    for (int l = 0; l < layer; l++) start += (size_t)(WIDTHS[l] + 1) * WIDTHS[l + 1];
    return start;
}

size_t model_size(void) { return layer_start(LAYERS); }

void model_init(float *weights) {
    /* How OpenBLAS splits a product among threads changes its rounding, and so the weights. */
    openblas_set_num_threads(1);
    uint64_t seed = 1;
    memset(weights, 0, model_size() * sizeof *weights);
    for (int l = 0; l < LAYERS; l++) {
        float *matrix = weights + layer_start(l);
        double bound = sqrt(3.0 / WIDTHS[l]);
        for (int i = 0; i < WIDTHS[l] * WIDTHS[l + 1]; i++)
            matrix[i] = (float)(bound * (2 * random_unit(&seed) - 1));
    }
}

static void forward(const float *weights, int count) {
    for (int l = 0; l < LAYERS; l++) {
        int in = WIDTHS[l], out = WIDTHS[l + 1];
        const float *matrix = weights + layer_start(l), *biases = matrix + in * out;
        float *output = activations[l + 1];
        for (int row = 0; row < count; row++) memcpy(output + row * out, biases, out * sizeof *biases);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, count, out, in, 1, activations[l], in, matrix,
                    out, 1, output, out);
        if (l + 1 == LAYERS) break;
        for (int i = 0; i < count * out; i++) output[i] = output[i] > 0 ? output[i] : 0;
    }
}

static void backward(const float *weights, int count, float *gradients) {
    for (int l = LAYERS - 1; l >= 0; l--) {
        int in = WIDTHS[l], out = WIDTHS[l + 1];
        const float *error = errors[l + 1];
        float *of_matrix = gradients + layer_start(l), *of_biases = of_matrix + in * out;
        cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, in, out, count, 1, activations[l], in, error,
                    out, 0, of_matrix, out);
        memset(of_biases, 0, out * sizeof *of_biases);
        for (int row = 0; row < count; row++) cblas_saxpy(out, 1, error + row * out, 1, of_biases, 1);
        if (l == 0) break;
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, count, in, out, 1, error, out,
                    weights + layer_start(l), out, 0, errors[l], in);
        for (int i = 0; i < count * in; i++) errors[l][i] = activations[l][i] > 0 ? errors[l][i] : 0;
    }
}

static int best_class(const float *scores) {
    int best = 0;
    for (int c = 1; c < CLASSES; c++)
        if (scores[c] > scores[best]) best = c;
    return best;
}

/* The cross-entropy of the softmax of `scores`. Writes its gradient, times `scale`. */
static float cross_entropy(const float *scores, int label, float scale, float *error) {
    float highest = scores[best_class(scores)], total = 0;
    for (int c = 0; c < CLASSES; c++) total += error[c] = expf(scores[c] - highest);
    for (int c = 0; c < CLASSES; c++) error[c] = scale * (error[c] / total - (float)(c == label));
    return logf(total) + highest - scores[label];
}

double model_gradients(const float *weights, const struct dataset *data, const uint32_t *pictures, int count,
                       float *gradients) {
    for (int row = 0; row < count; row++)
        dataset_image(data, pictures[row], activations[0] + row * IMAGE_PIXELS);
    forward(weights, count);
    double loss = 0;
    for (int row = 0; row < count; row++)
        loss += cross_entropy(activations[LAYERS] + row * CLASSES, data->labels[pictures[row]],
                              1 / (float)count, errors[LAYERS] + row * CLASSES);
    backward(weights, count, gradients);
    return loss / count;
}

double model_accuracy(const float *weights, const struct dataset *data) {
    size_t right = 0;
    for (size_t first = 0; first < data->count; first += MODEL_BATCH_MAX) {
        int count = data->count - first < MODEL_BATCH_MAX ? (int)(data->count - first) : MODEL_BATCH_MAX;
        for (int row = 0; row < count; row++)
            dataset_image(data, first + row, activations[0] + row * IMAGE_PIXELS);
        forward(weights, count);
        for (int row = 0; row < count; row++)
            right += best_class(activations[LAYERS] + row * CLASSES) == data->labels[first + row];
    }
    return (double)right / (double)data->count;
}
