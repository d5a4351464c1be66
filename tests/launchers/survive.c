/* Shows whether a launcher lets survivors go on. With an argument, the rank dies once the group has formed.
 */
#include <gradsync.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

int main(int count, __attribute__((unused)) char **arguments) {
    gsync_group *group, *survivors;
    if (gsync_group_create(NULL, &group) != GSYNC_OK) return 1;
    if (count > 1) raise(SIGKILL);
    if (gsync_barrier(group) == GSYNC_OK || gsync_group_shrink(group, &survivors) != GSYNC_OK) return 1;
    sleep(1); /* time for the launcher to end them, if it is going to */
    if (gsync_barrier(survivors) == GSYNC_OK) printf("%d survivors\n", gsync_world_size(survivors));
    gsync_group_destroy(survivors);
    gsync_group_destroy(group);
    return 0;
}
