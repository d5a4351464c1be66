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

/* Twice, since a launcher's store must serve more than one meeting; and on both sides of the program's own
 * MPI. */
int main(void) {
    int failures = sum_ranks();
#ifdef WITH_MPI
    failures += MPI_Init(NULL, NULL) != MPI_SUCCESS;
#endif
    failures += sum_ranks();
#ifdef WITH_MPI
    failures += MPI_Finalize() != MPI_SUCCESS;
#endif
    return failures != 0;
}
