/* What the files of the public recovery calls share. */
#ifndef GROUP_RECOVERY_H
#define GROUP_RECOVERY_H

#include <gradsync/recovery.h>

/* This rank drops out of `group` for good, so that the others' shrink does not wait for it. Its own later
 * shrink returns `status` and this thread's last error, as this call does. */
gsync_status recovery_abandon(gsync_group *group, gsync_status status);

/* Collective, after the ranks' digests were found to differ, with `status` as the error. If only ranks that
 * have yet to catch up differ from the rest, they get that error and drop out, and the others get
 * GSYNC_ERR_PEER. */
gsync_status recovery_blame_joiners(gsync_group *group, uint64_t digest, gsync_status status);

/* More sources would not fill a receiver's link any better, and each costs it a connection. */
enum { TRANSFER_SOURCES_MAX = 16 };

/* Copies the trainer's state from ranks that hold the same bytes to the ranks that lack it. */
struct state_transfer {
    gsync_group *group;
    const gsync_region *regions;
    size_t region_count;
    int sources[TRANSFER_SOURCES_MAX], source_count;
    int receivers; /* how many */
};

/* Each source calls the first, and each receiver the second. A failure fails the group. */
gsync_status transfer_serve(const struct state_transfer *transfer);
gsync_status transfer_fetch(const struct state_transfer *transfer);

#endif
