#include "doctor/local_checks.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/path.h"
#include "bootstrap/store/store.h"
#include "collective/communicator.h"
#include "compress/compression.h"
#include "exchange/path.h"
#include "group/group.h"
#include "group/profile/trace.h"
#include "os/fd.h"
#include "transport/mpi/library.h"

/* The library finds out whether it can create a file by doing so, which doctor must not. */
static gsync_status check_folder(enum setting_id id, const char *path) {
    char folder[SETTING_TEXT_MAX + 1];
    path_folder(path, folder, sizeof folder);
    if (faccessat(AT_FDCWD, folder, W_OK | X_OK, AT_EACCESS) == 0) return GSYNC_OK;
    return FAIL_ERRNO("%s: cannot create %s", setting_get(id)->name, path);
}

static gsync_status check_store_file(const struct bootstrap_config *bootstrap) {
    if (!setting_is_set(SETTING_STORE_FILE)) return GSYNC_OK;
    struct store store = {.config = bootstrap};
    TRY(STORE_IN_FILE.read(&store, &(struct unique_id){0}));
    return is_root(bootstrap) ? check_folder(SETTING_STORE_FILE, bootstrap->file) : GSYNC_OK;
}

static gsync_status check_bootstrap(const gsync_group_config *config, struct bootstrap_config *bootstrap) {
    TRY(bootstrap_read(config, bootstrap));
    return check_store_file(bootstrap);
}

/* A group of one reads no rendezvous settings, so we check them for a group of two. A file that is never
 * opened stands in for the address that a launcher would give. We try the port range here, which real ranks
 * do during their rendezvous. */
static gsync_status check_future_bootstrap(gsync_group_config config) {
    struct bootstrap_config bootstrap;
    config.world_size = 2;
    if (!setting_is_set(SETTING_STORE_FILE)) config.store_file = "unused";
    TRY(check_bootstrap(&config, &bootstrap));
    if (!bootstrap.ports.first) return GSYNC_OK;
    struct address address = address_loopback(FAMILY_IPV4, 0);
    int listener;
    TRY(socket_listen_in(bootstrap.ports, &address, &listener));
    fd_close(&listener);
    return GSYNC_OK;
}

static gsync_status check_rendezvous(const struct launcher_info *launch, const gsync_group_config *resolved) {
    return launch->size > 1 ? check_bootstrap(resolved, &(struct bootstrap_config){0})
                            : check_future_bootstrap(*resolved);
}

/* This also loads the libraries of the path that the setting names. */
static gsync_status check_device_path(void) {
    int64_t path;
    TRY(setting_resolve(SETTING_DEVICE_PATH, "config.path", 0, &path));
    gsync_status status = device_paths_load((gsync_device_path)path);
    if (status == GSYNC_OK) return GSYNC_OK;
    return FAIL(status, "GRADSYNC_DEVICE_PATH=%s: %s", gsync_device_path_name((gsync_device_path)path),
                gsync_last_error());
}

static gsync_status check_transport(const gsync_group_config *config) {
    char name[MPI_NAME_MAX];
    if (config->transport == GSYNC_TRANSPORT_MPI) TRY(mpi_describe(name));
    else if (config->transport != GSYNC_TRANSPORT_TCP) return GSYNC_OK;
    const struct communicator without_shared_memory = {.base.size = 2};
    return communicator_check_algorithm(&without_shared_memory, config->algorithm);
}

/* Opening a trace creates its file, but writes nothing. */
static gsync_status check_trace_file(void) {
    char path[SETTING_TEXT_MAX];
    TRY(setting_text(SETTING_TRACE_FILE, path));
    if (*path && access(path, F_OK) != 0 && errno == ENOENT) return check_folder(SETTING_TRACE_FILE, path);
    struct trace *trace;
    TRY(trace_open(&trace));
    trace_close(trace);
    return GSYNC_OK;
}

gsync_status local_checks_run(const struct launcher_info *launch) {
    gsync_group_config config;
    TRY(group_resolve_config(NULL, &config));
    TRY(check_rendezvous(launch, &config));
    TRY(check_transport(&config));
    TRY(compression_parse(NULL, &(struct compression){0}));
    TRY(check_device_path());
    return check_trace_file();
}
