/* Linked against MPICH, this is an MPI with MPICH's binary interface under another vendor's name. */
#include <mpi.h>
#include <stdio.h>

__attribute__((visibility("default"))) int MPI_Get_library_version(char *version, int *resultlen) {
    *resultlen = snprintf(version, MPI_MAX_LIBRARY_VERSION_STRING, "MVAPICH Version:\t4.0\n");
    return MPI_SUCCESS;
}
