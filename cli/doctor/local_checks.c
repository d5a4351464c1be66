#include "doctor/local_checks.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/path.h"
#include "collective/communicator.h"
#include "compress/compression.h"
#include "group/group.h"
#include "reducer/trace.h"
#include "transport/mpi/library.h"

gsync_status vet_folder(enum setting_id id, const char *path) {
    char folder[SETTING_TEXT_MAX + 1];
    path_folder(path, folder, sizeof folder);
    if (faccessat(AT_FDCWD, folder, W_OK | X_OK, AT_EACCESS) == 0) return GSYNC_OK;
    return FAIL_ERRNO("%s: cannot create %s", setting_get(id)->name, path);
}

static gsync_status vet_transport(const gsync_group_config *config) {
    char name[MPI_NAME_MAX];
    if (config->transport == GSYNC_TRANSPORT_MPI) TRY(mpi_describe(name));
    else if (config->transport != GSYNC_TRANSPORT_TCP) return GSYNC_OK;
    const struct communicator without_shared_memory = {.base.size = 2};
    return communicator_check_algorithm(&without_shared_memory, config->algorithm);
}

/* Opening a trace creates its file, but writes nothing. */
static gsync_status vet_trace_file(void) {
    char path[SETTING_TEXT_MAX];
    TRY(setting_text(SETTING_TRACE_FILE, path));
    if (*path && access(path, F_OK) != 0 && errno == ENOENT) return vet_folder(SETTING_TRACE_FILE, path);
    struct trace *trace;
    TRY(trace_open(&trace));
    trace_close(trace);
    return GSYNC_OK;
}

gsync_status vet_settings(const struct launcher_info *launch) {
    gsync_group_config config;
    TRY(group_resolve_config(NULL, &config));
    TRY(vet_meeting(launch, &config));
    TRY(vet_transport(&config));
    TRY(compression_parse(NULL, &(struct compression){0}));
    TRY(vet_device_path());
    return vet_trace_file();
}
