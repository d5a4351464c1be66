/* The table of device paths, and the choice among them. The choice has two steps. When an exchange is
 * created, the ranks open every path that the config allows and that all of them can use. Each call then
 * takes the most preferred of those that supports its type and operation. */
#include <gradsync/collectives.h>
#include <stdlib.h>

#include "exchange/state.h"

extern const struct device_path STAGED_PATH, NCCL_PATH;
const struct device_path *const DEVICE_PATHS[DEVICE_PATHS_MAX + 1] = {&STAGED_PATH, &NCCL_PATH};

gsync_status device_paths_load(gsync_device_path kind) {
    for (const struct device_path *const *row = DEVICE_PATHS; *row; row++)
        if ((*row)->kind == kind && (*row)->load) TRY((*row)->load());
    return GSYNC_OK;
}

static gsync_status check_usable(gsync_exchange *exchange, const struct device_path *path) {
    if (!path->usable) return GSYNC_OK;
    char *reports = calloc(exchange->ranks, path->report_bytes);
    if (!reports) return FAIL_MEMORY("an exchange");
    char *ours = reports + exchange->rank * path->report_bytes;
    path->report(exchange, ours);
    gsync_status status = exchange->group
                              ? gsync_allgather(exchange->group, ours, reports, path->report_bytes, GSYNC_U8)
                              : GSYNC_OK;
    if (status == GSYNC_OK) status = path->usable(reports, exchange->ranks);
    free(reports);
    return status;
}

/* The paths after the fallback speed up traffic between ranks, so a single rank takes one only by name. */
gsync_status device_paths_choose(gsync_exchange *exchange, const struct device_path **chosen) {
    gsync_device_path wanted = exchange->args.config.path;
    bool automatic = wanted == GSYNC_DEVICE_PATH_AUTO, satisfied = automatic;
    for (const struct device_path *const *row = DEVICE_PATHS; *row; row++) {
        if (row != DEVICE_PATHS && (*row)->kind != wanted && !(automatic && exchange->ranks > 1)) continue;
        gsync_status status = check_usable(exchange, *row);
        if (status == GSYNC_ERR_UNSUPPORTED) continue;
        TRY(status);
        *chosen++ = *row;
        satisfied |= (*row)->kind == wanted;
    }
    return satisfied ? GSYNC_OK : GSYNC_ERR_UNSUPPORTED; /* the last `usable` has left its reason */
}

gsync_status device_path_open(gsync_exchange *exchange, const struct device_path *path) {
    struct open_path *open = &exchange->paths[exchange->path_count];
    open->path = path;
    gsync_status status = path->open(exchange, &open->state);
    if (open->state) exchange->path_count++;
    exchange->last_path = path;
    return status;
}

gsync_status device_path_run(gsync_exchange *exchange, const struct device_call *call) {
    const struct open_path *open = &exchange->paths[exchange->path_count - 1];
    while (open->path->can_run && !open->path->can_run(&call->call)) open--;
    exchange->last_path = open->path;
    return open->path->run(exchange, open->state, call);
}
