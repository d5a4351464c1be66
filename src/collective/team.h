/* What everything that moves a group's data shares. */
#ifndef COLLECTIVE_TEAM_H
#define COLLECTIVE_TEAM_H

#include "base/backoff.h"
#include "membership/health.h"
#include "transport/mpi/route.h"
#include "transport/shm/segment.h"
#include "transport/topology.h"

/* Connections of a group, for job_dial. Those to one peer take consecutive lanes from these. */
enum lane { LANE_SEGMENT = 0, LANE_COLLECTIVES = 16, LANE_MESSAGES = 32, LANE_BULK = 48 };

struct team {
    struct health *health;
    int rank, size;
    gsync_group_config config;
    enum wait_policy wait_policy;
    struct topology topology;
    struct shm_segment segment;
    struct mpi_route *mpi; /* if that is the transport */

    /* Only the thread that runs collectives writes these. */
    _Atomic uint64_t sent_bytes;
    _Atomic uint64_t *waited_ns; /* by rank */
};

/* Collective. On failure the team must still be destroyed. */
gsync_status team_create(struct health *health, const gsync_group_config *config, struct team *team);
void team_destroy(struct team *team);

static inline bool team_shares_memory(const struct team *team, int peer) {
    return team->segment.memory && team->topology.host[peer] == team->topology.host[team->rank];
}

static inline bool team_is_in_shared_memory(const struct team *team) {
    return team->segment.memory && team->topology.hosts == 1;
}

static inline bool team_is_on_loopback(const struct team *team) {
    return team->topology.hosts == 1 && team->config.transport == GSYNC_TRANSPORT_TCP;
}

/* Between the pieces of a long call that never has to wait, so that a failure still ends it. */
static inline gsync_status team_check(const struct team *team, const struct call_signature *call) {
    if (atomic_load_explicit(&team->health->status, memory_order_relaxed) == GSYNC_OK) return GSYNC_OK;
    return watchdog_check(team->health, call, NO_RANK, &(struct watchdog){0});
}

/* For a counter with one writer. */
static inline void counter_add(_Atomic uint64_t *counter, uint64_t amount) {
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

#endif
