#include "campaign/script.h"

#include "base/clock.h"
#include "support/test.h"

const char *const WAY_NAMES[] = {"shm", "tcp", "shm+tcp", "mpich", "openmpi"};
const char *const FAULT_NAMES[] = {"kill", "stop", "pause", "cut", "flicker", "loss", "corrupt"};

enum { TCP_HEADER_BYTES = 32 };

/* Shared memory has no network to fail. */
static void draw_pairing(struct script *script) {
    int pairing = (int)(script->seed % PAIRINGS);
    if (pairing >= FAULT_CUT) pairing += FAULTS - FAULT_CUT;
    script->way = pairing / FAULTS;
    script->fault = pairing % FAULTS;
}

static void draw_placement(struct script *script, uint64_t *seed) {
    script->size = 2 + (int)random_below(seed, uses_mpi(script) ? 2 : RANKS_MOST - 1);
    script->victim = (int)random_below(seed, script->size);
    if (script->way == WAY_SHM || script->way == WAY_OPENMPI) return;
    for (int rank = 0; rank < script->size; rank++) script->host_of[rank] = (int)random_below(seed, HOSTS);
    script->host_of[script->size - 1] = (script->host_of[0] + 1) % HOSTS;
}

/* Limits are short only where a run has to wait them out, so that a busy machine fails no other. */
static void draw_config(struct script *script, uint64_t *seed) {
    static const gsync_transport TRANSPORTS[WAYS] = {GSYNC_TRANSPORT_SHM, GSYNC_TRANSPORT_TCP,
                                                     GSYNC_TRANSPORT_AUTO, GSYNC_TRANSPORT_MPI,
                                                     GSYNC_TRANSPORT_MPI};
    gsync_group_config *config = &script->config;
    bool falls_silent = script->fault == FAULT_STOP || script->fault == FAULT_CUT;
    bool times_out =
        !is_harmless(script->fault) && (script->early || (uses_mpi(script) && script->fault >= FAULT_CUT));
    config->size = sizeof *config;
    config->transport = TRANSPORTS[script->way];
    config->silence_ms = falls_silent ? 1000 : 30000;
    config->timeout_ms = times_out ? 2500 : 40000;
    if (random_below(seed, 2)) config->algorithm = GSYNC_ALGORITHM_DOUBLING + random_below(seed, 5);
    if (random_below(seed, 2)) config->chunk_bytes = 4096 << random_below(seed, 5);
    config->connections = (int)random_below(seed, 4);
    config->checksum = random_below(seed, 2) || script->fault == FAULT_CORRUPT;
}

struct script script_draw(uint64_t seed) {
    struct script script = {.seed = seed};
    draw_pairing(&script);
    draw_placement(&script, &seed);
    /* MPI_Init has no time limit, so MPI is left to start in peace. */
    script.early = random_below(&seed, 6) == 0 && !uses_mpi(&script);
    script.delay_ns = (int64_t)random_below(&seed, (script.early ? 10 : 60) * NS_PER_MS);
    script.strength = script.fault == FAULT_LOSS ? 1 + (int)random_below(&seed, 10)
                                                 : TCP_HEADER_BYTES + (int)random_below(&seed, 200);
    script.largest_count = 1000 << 2 * random_below(&seed, 5);
    draw_config(&script, &seed);
    return script;
}
