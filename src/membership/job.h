/* A job is the set of processes that joined one rendezvous, in gsync_group_create or gsync_group_join. Its
 * ranks are called members, to tell them from the ranks of its groups, which are subsets. A job knows where
 * every member is, and opens connections between them. It runs one thread, the job thread, which accepts
 * connections and is the failure detector. All calls are thread-safe. */
#ifndef MEMBERSHIP_JOB_H
#define MEMBERSHIP_JOB_H

#include <gradsync/group.h>

#include "base/clock.h"
#include "bootstrap/member.h"

struct job;
struct health;

/* Forms a job by a rendezvous, as `config` and the launcher's variables say. The caller has already resolved
 * timeout_ms, silence_ms and the fields on how data moves. Members that differ in the latter fail, with an
 * error that names the setting. A job of one opens nothing and starts no thread. */
gsync_status job_create(const gsync_group_config *config, struct job **job);

void job_retain(struct job *job);

/* The last release tells the others that this member is leaving on purpose, and frees everything. */
void job_release(struct job *job);

/* Tells the others that this member has formed this job but goes on in the one that it came from. Unlike an
 * ordinary leaving, that counts against the quorum of any who have moved here. Only releasing may follow. */
void job_abandon(struct job *job);

/* Returns a number that is the same on all members, and differs between jobs of more than one. It is not
 * secret. */
uint64_t job_nonce(const struct job *job);

/* Whether the job's TCP connections are in TLS. All members agree on that. */
bool job_is_encrypted(const struct job *job);

/* A link counts as long from this round trip on. */
static const int64_t LONG_ROUND_TRIP_NS = 5 * NS_PER_MS;

/* Returns the network's longest round trip between the rendezvous root and a member, as the root's kernel
 * measured it. It is the same on all members. */
int64_t job_network_round_trip_ns(const struct job *job);

int job_size(const struct job *job);
int job_self(const struct job *job);
const struct job_member *job_member(const struct job *job, int member);

/* The rest opens data connections between two ranks of a group. The group numbers its channels as it likes,
 * to tell several connections of one pair apart. Descriptors come from FD_OPEN, are non-blocking, and hold no
 * unread byte of the handshake. */
enum route { ROUTE_TCP, ROUTE_UNIX }; /* a Unix socket reaches only this host; TCP has TCP_NODELAY set */

/* Connects to `rank`. That rank's job thread accepts the connection, so the rank need not be in a call, nor
 * even have created the group yet. Over a long link this mostly takes no time, as a spare connection is
 * ready. A failure here fails the group. */
gsync_status job_dial(struct health *health, int rank, enum route route, uint32_t channel, int *fd);

/* Returns a connection that `*rank` dialled on `channel`, or -1 if none comes within `wait_ns`. If `*rank` is
 * NO_RANK it takes any rank's, and sets `*rank`. With no wait and nothing queued, this takes no lock. */
int job_take(struct health *health, uint32_t channel, int64_t wait_ns, int *rank);

#endif
