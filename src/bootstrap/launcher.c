#include "bootstrap/launcher.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/settings.h"
#include "base/types.h"
#include "bootstrap/member.h"
#include "os/credentials.h"

static bool is_set(const char *name) {
    char text[SETTING_TEXT_MAX];
    return environment_text(name, text) != GSYNC_OK || *text;
}

static gsync_status add_to_id(struct launcher_info *launch, const char *name) {
    char text[SETTING_TEXT_MAX];
    TRY(environment_text(name, text));
    size_t length = strlen(launch->id);
    snprintf(launch->id + length, sizeof launch->id - length, "/%.100s", text);
    return GSYNC_OK;
}

/* torchrun's agent keeps MASTER_PORT for a store of its own, so rank 0 cannot listen there. */
static gsync_status read_torchrun(struct launcher_info *launch) {
    char text[SETTING_TEXT_MAX];
    TRY(environment_text("TORCHELASTIC_USE_AGENT_STORE", text));
    if (strcasecmp(text, "true") != 0) return GSYNC_OK;
    launch->name = "torchrun";
    launch->store = STORE_TORCHRUN;
    return GSYNC_OK;
}

static gsync_status read_open_mpi(struct launcher_info *launch) {
    launch->store = STORE_PMIX;
    return add_to_id(launch, "PMIX_NAMESPACE");
}

/* Hydra, MPICH's launcher, gives a launch no name. On one host all ranks hold a socket to the same proxy,
 * though, so the proxy's pid serves as one. */
static gsync_status read_hydra(struct launcher_info *launch) {
    int64_t fd = -1;
    TRY(environment_integer("PMI_FD", 0, INT_MAX, &fd));
    snprintf(launch->id, sizeof launch->id, "/hydra/%d", launch->one_host ? unix_peer_pid((int)fd) : 0);
    if (fd >= 0) launch->store = STORE_PMI;
    return GSYNC_OK;
}

gsync_status launcher_first_node(const char *list, char host[HOST_TEXT_MAX]) {
    size_t length = 0;
    const char *next = list;
    for (; *next && *next != ',' && length < HOST_TEXT_MAX - 1; next++) {
        if (*next != '[') {
            host[length++] = *next;
            continue;
        }
        const char *end = strchr(next, ']');
        if (!end || !isdigit((unsigned char)next[1])) break;
        while (isdigit((unsigned char)*++next) && length < HOST_TEXT_MAX - 1) host[length++] = *next;
        next = end;
    }
    host[length] = '\0';
    if (length && length < HOST_TEXT_MAX - 1 && (!*next || *next == ',')) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "SLURM_STEP_NODELIST=\"%.200s\": expected a list such as gpu[01-04]",
                list);
}

static gsync_status read_slurm(struct launcher_info *launch) {
    char list[SETTING_TEXT_MAX];
    int64_t nodes = 0;
    TRY(environment_integer("SLURM_STEP_NUM_NODES", 1, INT_MAX, &nodes));
    TRY(environment_text("SLURM_STEP_NODELIST", list));
    if (*list) TRY(launcher_first_node(list, launch->first_host));
    launch->one_host = nodes == 1;
    TRY(add_to_id(launch, "SLURM_JOB_ID"));
    return add_to_id(launch, "SLURM_STEP_ID");
}

/* The first row whose `marker` variable is set wins. The innermost launcher comes first, because torchrun and
 * mpirun may themselves be started by srun, whose variables they pass on. Slurm's marker belongs to a job
 * step: a batch script has SLURM_PROCID and SLURM_NTASKS as well, but is only one process. */
static const struct launcher {
    const char *name, *marker, *rank, *size, *local_size;
    gsync_status (*read)(struct launcher_info *launch);
} LAUNCHERS[] = {
    {"RANK and WORLD_SIZE", "WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", read_torchrun},
    {"Open MPI", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE", read_open_mpi},
    {"MPICH", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", read_hydra},
    {"Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", NULL, read_slurm},
    {"PMI", "PMI_SIZE", "PMI_RANK", "PMI_SIZE", NULL, read_hydra},
};

static gsync_status read_launcher(const struct launcher *launcher, int64_t size,
                                  struct launcher_info *launch) {
    int64_t rank = 0, local_size = 0;
    TRY(environment_integer(launcher->rank, 0, size - 1, &rank));
    if (launcher->local_size) TRY(environment_integer(launcher->local_size, 1, INT_MAX, &local_size));
    *launch = (struct launcher_info){launcher->name, (int)rank, (int)size, .one_host = local_size == size};
    launch->many_hosts = local_size && local_size < size;
    return launcher->read(launch);
}

/* Scripts often export WORLD_SIZE and leave the rank to srun or mpirun, so a row with a size but no rank is
 * skipped. */
gsync_status launcher_read(struct launcher_info *launch) {
    *launch = (struct launcher_info){0};
    const struct launcher *rankless = NULL;
    for (const struct launcher *launcher = LAUNCHERS; launcher < LAUNCHERS + COUNT_OF(LAUNCHERS);
         launcher++) {
        if (!is_set(launcher->marker)) continue;
        int64_t size = 0;
        TRY(environment_integer(launcher->size, 1, JOB_MEMBERS_MAX, &size));
        if (size && is_set(launcher->rank)) return read_launcher(launcher, size, launch);
        if (size > 1 && !rankless) rankless = launcher;
    }
    if (rankless) return FAIL(GSYNC_ERR_ARGUMENT, "%s is set but %s is not", rankless->size, rankless->rank);
    if (is_set("RANK") && !is_set("WORLD_SIZE"))
        return FAIL(GSYNC_ERR_ARGUMENT, "RANK is set but WORLD_SIZE is not");
    return GSYNC_OK;
}
