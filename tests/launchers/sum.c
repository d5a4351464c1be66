/* The program that every launcher starts: it knows nothing of any of them. */
#include <gradsync.h>
#include <stdio.h>

#ifdef WITH_MPI
#include <mpi.h>
#endif

static int sum_ranks(void) {
    gsync_group *group = NULL;
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    int sum = 0;
    gsync_status status = gsync_group_create(NULL, &group);
    if (status == GSYNC_OK)
        status = gsync_allreduce(group, &(int){gsync_rank(group)}, &sum, 1, GSYNC_I32, GSYNC_SUM);
    if (status == GSYNC_OK) status = gsync_group_get_stats(group, &stats);
    if (status == GSYNC_OK)
        printf("rank %d of %d on %d hosts: %d\n", gsync_rank(group), gsync_world_size(group), stats.hosts,
               sum);
    else fprintf(stderr, "%s\n", gsync_last_error());
    gsync_group_destroy(group);
    return status != GSYNC_OK;
}

/* It sums twice, since a launcher's store must serve more than one rendezvous. The program's own MPI starts
 * between the two, or before both if there is an argument. */
int main(int argc, __attribute__((unused)) char **argv) {
    int failures = argc > 1 ? 0 : sum_ranks();
#ifdef WITH_MPI
    failures += MPI_Init(NULL, NULL) != MPI_SUCCESS;
#endif
    if (argc > 1) failures += sum_ranks();
    failures += sum_ranks();
#ifdef WITH_MPI
    failures += MPI_Finalize() != MPI_SUCCESS;
#endif
    return failures != 0;
}
