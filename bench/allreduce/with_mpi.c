#include "library.h"

#include <mpi.h>

void library_start(int *rank, int *world) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, world);
}

void library_stop(void) { MPI_Finalize(); }

void *library_alloc(size_t bytes) {
    void *memory;
    MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &memory);
    return memory;
}

void library_free(void *memory) { MPI_Free_mem(memory); }

void library_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

double library_largest(double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
}

void library_allreduce(float *values, size_t count) {
    MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void library_broadcast(float *values, size_t count) {
    MPI_Bcast(values, (int)count, MPI_FLOAT, 0, MPI_COMM_WORLD);
}

void library_allgather(float *values, size_t count_per_rank) {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, values, (int)count_per_rank, MPI_FLOAT, MPI_COMM_WORLD);
}

void library_reduce_scatter(const float *values, float *part, size_t count_per_rank) {
    MPI_Reduce_scatter_block(values, part, (int)count_per_rank, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}
