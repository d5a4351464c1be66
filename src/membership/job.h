/* A job: the ranks that met in one gsync_group_create, here called members. Groups are subsets of them.
 * A job knows where every member is, opens connections between them, and runs one thread that accepts
 * connections and watches the other members. All calls are thread-safe. */
#ifndef MEMBERSHIP_JOB_H
#define MEMBERSHIP_JOB_H

#include <gradsync/group.h>

#include "bootstrap/member.h"

struct job;
struct health;

/* Meets the other members, as `config` and the launcher's variables say. timeout_ms, silence_ms and the
 * fields on how data moves are already resolved; members that differ in the latter fail, naming the
 * setting. A job of one opens nothing and starts no thread. */
gsync_status job_create(const gsync_group_config *config, struct job **job);

void job_retain(struct job *job);

/* The last release tells the others that this member left in good order, and frees everything. */
void job_release(struct job *job);

/* The same on all members, and different in every job of several. It is no secret. */
uint64_t job_nonce(const struct job *job);

int job_size(const struct job *job);
int job_self(const struct job *job);
const struct job_member *job_member(const struct job *job, int member);

/* Connections between two ranks of a watched group. A group numbers its lanes as it likes. Descriptors
 * come from FD_OPEN, are non-blocking, and hold no unread byte of the handshake. */
enum route { ROUTE_TCP, ROUTE_UNIX }; /* a Unix socket reaches only this host; TCP has TCP_NODELAY set */

/* Connects to `rank`. Its job thread admits the connection, so that rank need not be in a call, nor watch
 * the group yet. A failure fails the watch. */
gsync_status job_dial(struct health *health, int rank, enum route route, uint32_t channel, int *fd);

/* Takes a connection that `*rank` dialled on `lane`, waiting at most `wait_ns` for it; -1 if none came.
 * If `*rank` is NO_RANK it takes anybody's, and sets `*rank`. With no wait and nothing there, this takes
 * no lock. */
int job_take(struct health *health, uint32_t channel, int64_t wait_ns, int *rank);

#endif
