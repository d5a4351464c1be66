/* Checks the settings of the rendezvous. */
#include "bootstrap/store/store.h"
#include "doctor/local_checks.h"
#include "os/fd.h"

static gsync_status check_store_file(const struct bootstrap_config *bootstrap) {
    if (!setting_is_set(SETTING_STORE_FILE)) return GSYNC_OK;
    struct store store = {.config = bootstrap};
    TRY(STORE_IN_FILE.read(&store, &(struct unique_id){0}));
    return is_root(bootstrap) ? vet_folder(SETTING_STORE_FILE, bootstrap->file) : GSYNC_OK;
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

gsync_status vet_meeting(const struct launcher_info *launch, const gsync_group_config *resolved) {
    return launch->size > 1 ? check_bootstrap(resolved, &(struct bootstrap_config){0})
                            : check_future_bootstrap(*resolved);
}
