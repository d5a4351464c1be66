/* The mean of every rank's gradients:  gradsync run -n 4 -- ./minimal */
#include <gradsync.h>
#include <stdio.h>

static gsync_status average(gsync_group *group) {
    float gradients[] = {(float)gsync_rank(group), 1};
    gsync_status status = gsync_allreduce(group, gradients, gradients, 2, GSYNC_F32, GSYNC_AVG);
    if (status == GSYNC_OK)
        printf("rank %d holds %g and %g\n", gsync_rank(group), gradients[0], gradients[1]);
    return status;
}

int main(void) {
    gsync_group *group = NULL;
    gsync_status status = gsync_group_create(NULL, &group);
    if (status == GSYNC_OK) status = average(group);
    if (status != GSYNC_OK) fprintf(stderr, "%s\n", gsync_last_error());
    gsync_group_destroy(group);
    return status != GSYNC_OK;
}
