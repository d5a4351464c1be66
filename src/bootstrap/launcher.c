#include "bootstrap/launcher.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/types.h"
#include "bootstrap/member.h"
#include "bootstrap/store/store.h"
#include "os/ancestors.h"
#include "os/credentials.h"

static bool is_set(const char *name) { return environment_span(name, &(const char *){NULL}) > 0; }

static void add_to_id(struct launcher_info *launch, const char *name) {
    enum { PART_MAX = 100 };
    const char *text;
    int part = (int)min_size(environment_span(name, &text), PART_MAX);
    size_t length = strlen(launch->id);
    snprintf(launch->id + length, sizeof launch->id - length, "/%.*s", part, text);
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

static gsync_status read_pmix(struct launcher_info *launch) {
    launch->store = STORE_PMIX;
    add_to_id(launch, "PMIX_NAMESPACE");
    return GSYNC_OK;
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

/* The ranks of one host all have the same proxy's port, which names the launch as its pid does above. */
static gsync_status read_pmi_port(struct launcher_info *launch) {
    if (launch->one_host) add_to_id(launch, "PMI_PORT");
    if (is_set("PMI_PORT")) launch->store = STORE_PMI;
    return GSYNC_OK;
}

static gsync_status read_flux(struct launcher_info *launch) {
    int64_t nodes = 0;
    TRY(environment_integer("FLUX_JOB_NNODES", 1, INT_MAX, &nodes));
    launch->one_host = nodes == 1;
    if (is_set("PMI_FD")) launch->store = STORE_PMI;
    add_to_id(launch, "FLUX_JOB_ID");
    return GSYNC_OK;
}

static gsync_status read_pals(struct launcher_info *launch) {
    if (is_set("PALS_APID")) add_to_id(launch, "PALS_APID");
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

/* The list of a large step whose nodes are scattered runs to many kilobytes. */
static gsync_status read_first_node(char host[HOST_TEXT_MAX]) {
    const char *text;
    size_t length = environment_span("SLURM_STEP_NODELIST", &text);
    if (length == 0) return GSYNC_OK;
    char *list = strndup(text, length);
    gsync_status status = list ? launcher_first_node(list, host) : FAIL_MEMORY("SLURM_STEP_NODELIST");
    free(list);
    return status;
}

static gsync_status read_slurm(struct launcher_info *launch) {
    int64_t nodes = 0;
    TRY(environment_integer("SLURM_STEP_NUM_NODES", 1, INT_MAX, &nodes));
    launch->one_host = nodes == 1;
    add_to_id(launch, "SLURM_JOB_ID");
    add_to_id(launch, "SLURM_STEP_ID");
    return read_first_node(launch->first_host);
}

/* For launchers that tell a process its rank but not the size, which the job script can export. A size of 1
 * is not taken, since it would belong to an outer launcher. */
static gsync_status size_from_user(struct launch_size *size) {
    TRY(environment_integer("WORLD_SIZE", 1, JOB_MEMBERS_MAX, &size->all));
    return size->all > 1 ? GSYNC_OK : FAIL(GSYNC_ERR_ARGUMENT, "this launcher has no variable for it");
}

/* The first row whose `marker` variable is set wins. The launcher that is usually innermost comes first,
 * because torchrun and mpirun may themselves be started by srun, whose variables they pass on. Slurm's marker
 * belongs to a job step: a batch script has SLURM_PROCID and SLURM_NTASKS as well, but is only one process.
 *
 * A launcher gives the size in the variable `size`, or through `ask`. The rows with neither form no group:
 * they are here so that their ranks are refused, rather than each left to train alone. */
static const struct launcher {
    const char *name, *marker, *rank, *size, *local_size;
    gsync_status (*read)(struct launcher_info *launch);
    gsync_status (*ask)(struct launch_size *size);
} LAUNCHERS[] = {
    {"RANK and WORLD_SIZE", "WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", .read = read_torchrun},
    {"Open MPI", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE", .read = read_pmix},
    {"MPICH", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", .read = read_hydra},
    {"MVAPICH", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE",
     "MV2_COMM_WORLD_LOCAL_SIZE", .read = read_pmi_port},
    {"MPICH", "PMI_PORT", "PMI_ID", NULL, "MPI_LOCALNRANKS", .read = read_pmi_port, .ask = pmi_ask_size},
    {"Flux", "FLUX_JOB_SIZE", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", .read = read_flux},
    {"Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", .read = read_slurm},
    {"PMI", "PMI_SIZE", "PMI_RANK", "PMI_SIZE", .read = read_hydra},
    {"jsrun", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE",
     .local_size = "JSM_NAMESPACE_LOCAL_SIZE"},
    {"PMIx", "PMIX_RANK", "PMIX_RANK", .read = read_pmix, .ask = pmix_ask_size},
    {"PALS", "PALS_RANKID", "PALS_RANKID", NULL, "PALS_LOCAL_SIZE", .read = read_pals, .ask = size_from_user},
    {"aprun", "ALPS_APP_PE", "ALPS_APP_PE", .ask = size_from_user},
    {"PMI", "PMI_RANK", .rank = "PMI_RANK"},
    {"Slurm", "SLURM_PROCID", .rank = "SLURM_PROCID"},
    {"pbsdsh", "PBS_VNODENUM", .rank = "PBS_VNODENUM"},
};

static const struct launcher *const LAUNCHERS_END = LAUNCHERS + COUNT_OF(LAUNCHERS);

static bool is_at_least(const char *name, int64_t least) {
    int64_t value = 0;
    return name && environment_integer(name, 0, INT64_MAX, &value) == GSYNC_OK && value >= least;
}

/* Returns a variable which shows that the launcher has started more than one process, or NULL. */
static const char *sign_of_several(const struct launcher *launcher) {
    if (!is_set(launcher->marker) || !is_set(launcher->rank)) return NULL;
    if (is_at_least(launcher->size, 2)) return launcher->size;
    if (is_at_least(launcher->rank, 1)) return launcher->rank;
    return is_at_least(launcher->local_size, 2) ? launcher->local_size : NULL;
}

static bool was_started_by(int pid, const struct launcher *launcher) {
    const char *const names[] = {launcher->marker, launcher->rank, launcher->size, launcher->local_size};
    return process_started_with(pid, names, COUNT_OF(names));
}

/* Of two launchers whose variables are both set, the outer one's are in an ancestor that lacks those of the
 * inner one. Returns the inner one, or NULL if no ancestor tells them apart. That is so when a launcher's
 * daemon starts the process with an environment that was sent from elsewhere, as srun's does. */
static const struct launcher *inner_of(const struct launcher *a, const struct launcher *b) {
    for (int pid = PROCESS_SELF; pid != 0; pid = process_parent(pid)) {
        bool has_a = was_started_by(pid, a), has_b = was_started_by(pid, b);
        if (has_a != has_b) return has_a ? b : a;
    }
    return NULL;
}

/* Decides whether to believe a launcher that says that this process is alone. It is right for
 * `srun -n 8 torchrun --standalone`, and wrong for `RANK=0 WORLD_SIZE=1 mpirun -n 8`, where every rank would
 * train by itself unnoticed. A wrong size above 1 needs no such check, since two processes then claim one
 * rank and the rendezvous fails. */
static gsync_status check_alone(const struct launcher *launcher, bool *is_outer) {
    for (const struct launcher *other = launcher + 1; other < LAUNCHERS_END && !*is_outer; other++) {
        const char *sign = sign_of_several(other);
        if (!sign && !(other->ask && is_set(other->marker))) continue;
        const struct launcher *inner = inner_of(launcher, other);
        *is_outer = inner == other;
        if (sign && !inner)
            return FAIL(
                GSYNC_ERR_ARGUMENT,
                "%s says that this process is alone, but %s=%s shows that it is one of several: unset "
                "the one that belongs to an outer launcher, or start a rank that is meant to be alone "
                "with gradsync run -n 1",
                launcher->size ? launcher->size : launcher->marker, sign, getenv(sign));
    }
    return GSYNC_OK;
}

static gsync_status read_launcher(const struct launcher *launcher, struct launch_size size,
                                  struct launcher_info *launch) {
    int64_t rank = 0;
    TRY(environment_integer(launcher->rank, 0, size.all - 1, &rank));
    if (launcher->local_size) TRY(environment_integer(launcher->local_size, 1, INT_MAX, &size.local));
    *launch =
        (struct launcher_info){launcher->name, (int)rank, (int)size.all, .one_host = size.local == size.all,
                               .many_hosts = size.local && size.local < size.all};
    return launcher->read ? launcher->read(launch) : GSYNC_OK;
}

/* Returns a size of 0 if the launcher does not say, and then keeps the first reason in `unanswered`. That is
 * no error yet: a later row may know the size, or the process may really be alone. */
static struct launch_size ask_size(const struct launcher *launcher, struct saved_error *unanswered) {
    struct launch_size size = {0};
    gsync_status status = launcher->ask(&size);
    if (status == GSYNC_OK && (size.all < 1 || size.all > JOB_MEMBERS_MAX))
        status = FAIL(GSYNC_ERR_ARGUMENT, "it is not from 1 to %d", JOB_MEMBERS_MAX);
    if (status == GSYNC_OK) return size;
    log_line(LOG_INFO, "%s is set, but the number of ranks is unknown: %s", launcher->marker,
             gsync_last_error());
    if (unanswered->status == GSYNC_OK) error_save(status, unanswered);
    return (struct launch_size){0};
}

/* No launcher has given both a rank and a size, so the process is alone unless a variable says otherwise. */
static gsync_status refuse_several(const struct launcher *rankless, const struct saved_error *unanswered) {
    if (unanswered->status == GSYNC_ERR_ABORTED) return error_restore(unanswered);
    if (rankless) return FAIL(GSYNC_ERR_ARGUMENT, "%s is set but %s is not", rankless->size, rankless->rank);
    if (is_set("RANK") && !is_set("WORLD_SIZE"))
        return FAIL(GSYNC_ERR_ARGUMENT, "RANK is set but WORLD_SIZE is not");
    for (const struct launcher *launcher = LAUNCHERS; launcher < LAUNCHERS_END; launcher++) {
        const char *sign = launcher->size ? NULL : sign_of_several(launcher);
        if (sign)
            return FAIL(
                GSYNC_ERR_ARGUMENT,
                "%s=%s shows that this process is one of several, but their number is unknown (%s): set "
                "WORLD_SIZE, and RANK=$%s in each process",
                sign, getenv(sign),
                unanswered->status == GSYNC_OK ? "no variable gives it" : unanswered->text, launcher->rank);
    }
    return GSYNC_OK;
}

/* Scripts often export WORLD_SIZE and leave the rank to srun or mpirun, so a row with a size but no rank is
 * skipped. */
gsync_status launcher_read(struct launcher_info *launch) {
    *launch = (struct launcher_info){0};
    const struct launcher *rankless = NULL;
    struct saved_error unanswered = {.status = GSYNC_OK};
    for (const struct launcher *launcher = LAUNCHERS; launcher < LAUNCHERS_END; launcher++) {
        if (!is_set(launcher->marker)) continue;
        struct launch_size size = {0};
        if (launcher->size) TRY(environment_integer(launcher->size, 1, JOB_MEMBERS_MAX, &size.all));
        if (!is_set(launcher->rank)) {
            if (size.all > 1 && !rankless) rankless = launcher;
            continue;
        }
        if (launcher->ask) size = ask_size(launcher, &unanswered);
        bool is_outer = false;
        if (size.all == 1) TRY(check_alone(launcher, &is_outer));
        if (size.all && !is_outer) return read_launcher(launcher, size, launch);
    }
    return refuse_several(rankless, &unanswered);
}
