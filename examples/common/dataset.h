/* Fashion-MNIST: grey pictures of ten kinds of clothing. These calls end the program if they fail. */
#ifndef COMMON_DATASET_H
#define COMMON_DATASET_H

#include <stddef.h>
#include <stdint.h>

enum { IMAGE_SIDE = 28, IMAGE_PIXELS = IMAGE_SIDE * IMAGE_SIDE, CLASSES = 10 };

struct dataset {
    size_t count;
    uint8_t *pixels; /* IMAGE_PIXELS for each picture */
    uint8_t *labels; /* each below CLASSES */
};

/* `part` is "train" or "t10k". The files are read from the folder that FASHION_MNIST_DIR names, or else
 * from where Debian's dataset-fashion-mnist puts them. */
struct dataset dataset_load(const char *part);
void dataset_free(struct dataset *dataset);

/* Writes one picture as IMAGE_PIXELS floats, scaled so that the training set has mean 0 and variance 1. */
void dataset_image(const struct dataset *dataset, size_t index, float *image);

/* Fills `order` with 0 to count - 1 in an order that depends only on `seed`. */
void shuffled_order(uint64_t seed, size_t count, uint32_t *order);

/* Advances `state` and returns a number in [0, 1), the same on every machine. */
double random_unit(uint64_t *state);

#endif
