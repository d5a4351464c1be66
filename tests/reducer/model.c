#include "reducer/model.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/reduce.h"

enum { GAP = 0x7b, RANKS_MAX = 64 };

static void choose_strides(struct item *item, gsync_tensor *tensor, uint64_t *seed, bool plain) {
    int order[MODEL_DIMENSIONS_MAX] = {0};
    for (int i = 0; i < tensor->ndim; i++) {
        int other = plain ? i : (int)random_below(seed, (size_t)i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    int64_t stride = plain ? 1 : 1 + (int64_t)random_below(seed, 2), origin = 0;
    for (int i = tensor->ndim - 1; i >= 0; i--) {
        int64_t extent = item->shape[order[i]] ? item->shape[order[i]] : 1;
        bool reversed = !plain && random_below(seed, 4) == 0;
        item->strides[order[i]] = reversed ? -stride : stride;
        origin += reversed ? (extent - 1) * stride : 0;
        stride *= extent + (plain ? 0 : (int64_t)random_below(seed, 2));
    }
    size_t size = gsync_dtype_size(item->dtype);
    item->storage_count = (size_t)stride;
    item->storage = malloc(item->storage_count * size);
    CHECK(item->storage);
    memset(item->storage, GAP, item->storage_count * size);
    tensor->data = item->storage;
    tensor->byte_offset = (size_t)origin * size;
    tensor->strides = plain && random_below(seed, 2) ? NULL : item->strides;
}

struct model *model_create(size_t count, int dtype, uint64_t shape_seed, uint64_t stride_seed) {
    static const size_t LONGEST[] = {0, 3000, 50, 12, 6};
    struct model *model = calloc(1, sizeof *model);
    CHECK(model && count <= MODEL_TENSORS_MAX);
    bool all_plain = stride_seed == 0;
    model->count = count;
    for (size_t t = 0; t < count; t++) {
        struct item *item = &model->items[t];
        size_t drawn = random_below(&shape_seed, 4);
        item->dtype = (gsync_dtype)(dtype == MIXED_TYPES ? (int)drawn : dtype);
        int dimensions = t == 0 ? 1 : (int)random_below(&shape_seed, MODEL_DIMENSIONS_MAX + 1);
        item->count = 1;
        for (int d = 0; d < dimensions; d++) {
            item->shape[d] = t == 5   ? 0
                             : t == 0 ? 2999
                                      : 1 + (int64_t)random_below(&shape_seed, LONGEST[dimensions]);
            item->count *= (size_t)item->shape[d];
        }
        CHECK_OK(gsync_tensor_wrap(NULL, item->dtype, dimensions, item->shape, &model->tensors[t]));
        choose_strides(item, &model->tensors[t], &stride_seed,
                       all_plain || random_below(&stride_seed, 3) == 0);
        model->elements += item->count;
    }
    return model;
}

void model_destroy(struct model *model) {
    for (size_t t = 0; t < model->count; t++) free(model->items[t].storage);
    free(model);
}

static char *address(const struct model *model, size_t t, size_t index) {
    const gsync_tensor *tensor = &model->tensors[t];
    int64_t offset = tensor->strides ? 0 : (int64_t)index;
    for (int d = tensor->ndim - 1; tensor->strides && d >= 0; index /= (size_t)tensor->shape[d--])
        offset += (int64_t)(index % (size_t)tensor->shape[d]) * tensor->strides[d];
    return (char *)tensor->data + tensor->byte_offset +
           offset * (int64_t)gsync_dtype_size(model->items[t].dtype);
}

double model_get(const struct model *model, size_t tensor, size_t index) {
    double value;
    kernel_convert(address(model, tensor, index), model->items[tensor].dtype, 1, &value, GSYNC_F64);
    return value;
}

void model_set(struct model *model, size_t tensor, size_t index, double value) {
    kernel_convert(&value, GSYNC_F64, 1, address(model, tensor, index), model->items[tensor].dtype);
}

double rounded(double value, gsync_dtype dtype) {
    if (dtype == GSYNC_F64) return value;
    if (dtype == GSYNC_F32) return (float)value;
    uint16_t narrow;
    kernel_convert(&value, GSYNC_F64, 1, &narrow, dtype);
    kernel_convert(&narrow, dtype, 1, &value, GSYNC_F64);
    return value;
}

double model_value(const struct model *model, int source, int step, size_t tensor, size_t index) {
    uint64_t seed = (uint64_t)source << 52 ^ (uint64_t)step << 36 ^ tensor << 28 ^ index;
    double value = random_real(&seed);
    return rounded(value * (double)(1 << random_below(&seed, 6)), model->items[tensor].dtype);
}

void model_fill(struct model *model, int source, int step) {
    for (size_t t = 0; t < model->count; t++)
        for (size_t i = 0; i < model->items[t].count; i++)
            model_set(model, t, i, model_value(model, source, step, t, i));
}

double tree_sum(const double *values, int count, gsync_dtype dtype) {
    if (count == 1) return values[0];
    int split = 1;
    while (2 * split < count) split *= 2;
    double left = tree_sum(values, split, dtype), right = tree_sum(values + split, count - split, dtype);
    return dtype == GSYNC_F64 ? left + right : (float)left + (float)right;
}

double model_reduced(const struct model *model, int ranks, int step, bool sum, uint64_t absent, size_t tensor,
                     size_t index) {
    gsync_dtype dtype = model->items[tensor].dtype;
    double values[RANKS_MAX] = {0};
    for (int rank = 0; rank < ranks; rank++)
        values[rank] = absent >> rank & 1 ? 0 : model_value(model, rank, step, tensor, index);
    double total = tree_sum(values, ranks, dtype);
    if (!sum) total = dtype == GSYNC_F64 ? total / ranks : (float)total / (float)ranks;
    return rounded(total, dtype);
}

void model_check_reduced(const struct model *model, int ranks, int step, bool sum) {
    for (size_t t = 0; t < model->count; t++)
        for (size_t i = 0; i < model->items[t].count; i++)
            CHECK(model_get(model, t, i) == model_reduced(model, ranks, step, sum, 0, t, i));
}

void model_check_zero(const struct model *model) {
    for (size_t t = 0; t < model->count; t++)
        for (size_t i = 0; i < model->items[t].count; i++) CHECK(model_get(model, t, i) == 0);
}

void model_check_gaps(const struct model *model) {
    for (size_t t = 0; t < model->count; t++) {
        const struct item *item = &model->items[t];
        size_t size = gsync_dtype_size(item->dtype), bytes = item->storage_count * size;
        char *copy = malloc(bytes);
        CHECK(copy);
        memcpy(copy, item->storage, bytes);
        for (size_t i = 0; i < item->count; i++)
            memset(copy + (address(model, t, i) - item->storage), GAP, size);
        for (size_t i = 0; i < bytes; i++) CHECK(copy[i] == GAP);
        free(copy);
    }
}

uint64_t model_hash(const struct model *model) {
    uint64_t hash = 0;
    for (size_t t = 0; t < model->count; t++)
        for (size_t i = 0; i < model->items[t].count; i++) {
            double value = model_get(model, t, i);
            uint64_t bits;
            memcpy(&bits, &value, sizeof bits);
            hash ^= bits;
            hash = random_next(&hash);
        }
    return hash;
}

gsync_reducer *reducer_for(struct rank *self, gsync_reducer_config config, size_t max_count) {
    gsync_reducer *reducer = NULL;
    config.size = sizeof config;
    CHECK_OK(gsync_reducer_create(self->group, &config, max_count, &reducer));
    return reducer;
}

gsync_reducer_stats stats_of(gsync_reducer *reducer) {
    gsync_reducer_stats stats = GSYNC_INIT(gsync_reducer_stats);
    CHECK_OK(gsync_reducer_get_stats(reducer, &stats));
    return stats;
}
