#include "library.h"

#include <gradsync.h>
#include <stdio.h>
#include <stdlib.h>

static gsync_group *group;

static void check(gsync_status status) {
    if (status == GSYNC_OK) return;
    fprintf(stderr, "rank %d: %s\n", gsync_rank(group), gsync_last_error());
    exit(1);
}

void library_start(int *rank, int *world) {
    check(gsync_group_create(NULL, &group));
    *rank = gsync_rank(group);
    *world = gsync_world_size(group);
}

void library_stop(void) { gsync_group_destroy(group); }

void *library_alloc(size_t bytes) {
    void *memory;
    check(gsync_alloc(group, bytes, &memory));
    return memory;
}

void library_free(void *memory) { gsync_free(group, memory); }

void library_barrier(void) { check(gsync_barrier(group)); }

double library_largest(double value) {
    check(gsync_allreduce(group, &value, &value, 1, GSYNC_F64, GSYNC_MAX));
    return value;
}

void library_allreduce(float *values, size_t count) {
    check(gsync_allreduce(group, values, values, count, GSYNC_F32, GSYNC_SUM));
}

void library_broadcast(float *values, size_t count) {
    check(gsync_broadcast(group, values, count, GSYNC_F32, 0));
}

void library_allgather(float *values, size_t count_per_rank) {
    check(gsync_allgather(group, values, values, count_per_rank, GSYNC_F32));
}

void library_reduce_scatter(const float *values, float *part, size_t count_per_rank) {
    check(gsync_reduce_scatter(group, values, part, count_per_rank, GSYNC_F32, GSYNC_SUM));
}
