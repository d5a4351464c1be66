#include "common/dataset.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "common/report.h"

enum { IDX_OF_BYTES = 0x800, PICTURES_MAX = 1000000 };

static const float PIXEL_MEAN = 72.9f, PIXEL_DEVIATION = 90.0f;

static gzFile open_file(const char *part, const char *kind, char path[PATH_MAX]) {
    const char *folder = getenv("FASHION_MNIST_DIR");
    snprintf(path, PATH_MAX, "%s/%s-%s-ubyte.gz", folder ? folder : "/usr/share/datasets/fashion-mnist", part,
             kind);
    gzFile file = gzopen(path, "rbe");
    if (!file)
        die("%s: %s; install dataset-fashion-mnist, or set FASHION_MNIST_DIR to the folder of its four files",
            path, strerror(errno));
    return file;
}

static uint32_t read_word(gzFile file) {
    uint32_t word;
    return gzread(file, &word, sizeof word) == sizeof word ? ntohl(word) : 0;
}

/* An IDX file holds its type, the length of each dimension, and then the bytes. */
static uint8_t *read_idx(const char *part, const char *kind, unsigned dimensions, size_t *count) {
    char path[PATH_MAX];
    gzFile file = open_file(part, kind, path);
    if (read_word(file) != IDX_OF_BYTES + dimensions) die("%s is not a Fashion-MNIST file", path);
    size_t bytes = *count = read_word(file);
    if (bytes == 0 || bytes > PICTURES_MAX) die("%s claims to hold %zu pictures", path, bytes);
    for (unsigned i = 1; i < dimensions; i++, bytes *= IMAGE_SIDE)
        if (read_word(file) != IMAGE_SIDE) die("%s: pictures must be %d pixels a side", path, IMAGE_SIDE);
    uint8_t *data = allocate(bytes, 1);
    if (gzfread(data, 1, bytes, file) != bytes || gzclose(file) != Z_OK) die("%s is damaged", path);
    return data;
}

struct dataset dataset_load(const char *part) {
    struct dataset dataset;
    size_t labels;
    dataset.pixels = read_idx(part, "images-idx3", 3, &dataset.count);
    dataset.labels = read_idx(part, "labels-idx1", 1, &labels);
    if (labels != dataset.count) die("%s has %zu pictures but %zu labels", part, dataset.count, labels);
    for (size_t i = 0; i < labels; i++)
        if (dataset.labels[i] >= CLASSES) die("%s: label %zu is %d", part, i, dataset.labels[i]);
    return dataset;
}

void dataset_free(struct dataset *dataset) {
    free(dataset->pixels);
    free(dataset->labels);
}

void dataset_image(const struct dataset *dataset, size_t index, float *image) {
    const uint8_t *pixels = dataset->pixels + index * IMAGE_PIXELS;
    for (int i = 0; i < IMAGE_PIXELS; i++) image[i] = ((float)pixels[i] - PIXEL_MEAN) * (1 / PIXEL_DEVIATION);
}

/* Knuth's 64-bit linear congruential generator, whose high bits are the good ones. */
double random_unit(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (double)(*state >> 11) * 0x1p-53;
}

void shuffled_order(uint64_t seed, size_t count, uint32_t *order) {
    for (size_t i = 0; i < count; i++) {
        size_t place = (size_t)(random_unit(&seed) * (double)(i + 1));
        order[i] = (uint32_t)i;
        order[i] = order[place];
        order[place] = (uint32_t)i;
    }
}
