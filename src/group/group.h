/* What the layers above may know of a group, beyond the public calls. */
#ifndef GROUP_GROUP_H
#define GROUP_GROUP_H

#include <gradsync/collectives.h>

#include "membership/health.h"

/* For health_fail, which fails the group with an error found above it, and for health_describe. */
struct health *group_health(const gsync_group *group);

/* The settings in force. Only the timeouts and the fields on how data moves are set. */
const gsync_group_config *group_config(const gsync_group *group);

/* Forms the group of `members` of `job`. Every one of them calls it, with the same `id`, which is new to
 * the job, and a resolved `config`. `sibling` may be NULL; see health_create. */
gsync_status group_open(struct job *job, uint64_t id, const int *members, int size,
                        const gsync_group_config *config, struct health *sibling, gsync_group **group);

/* The same, for all members of a new job. Releases `job`. */
gsync_status group_open_world(struct job *job, const gsync_group_config *config, gsync_group **group);

/* Fills in the timeouts and the fields on how data moves, from the environment and the defaults. */
gsync_status group_resolve_config(const gsync_group_config *given, gsync_group_config *resolved);

/* Changes the algorithm of later collectives. All ranks do so between the same two calls. */
gsync_status group_set_algorithm(gsync_group *group, gsync_algorithm algorithm);

/* Starts the group's thread and sets `count` requests aside, so that the first non-blocking collectives
 * need not. */
gsync_status group_prepare_requests(gsync_group *group, int count);

/* The group's sum tree: `order` lists the ranks host by host, and host h holds the places from
 * host_starts[h] up to host_starts[h + 1]. Sum within each host, then over the hosts. Returns the hosts. */
int group_sum_tree(const gsync_group *group, const int **order, const int **host_starts);

/* Nanoseconds that this rank has spent waiting for `rank` in collectives. Any thread may call it. */
int64_t group_waited_ns(const gsync_group *group, int rank);

#endif
