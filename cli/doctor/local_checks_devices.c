/* The setting by which devices exchange data. */
#include "doctor/local_checks.h"
#include "exchange/state.h"

gsync_status vet_device_path(void) {
    int64_t path;
    TRY(setting_resolve(SETTING_DEVICE_PATH, "config.path", 0, &path));
    gsync_status status = path == GSYNC_DEVICE_PATH_NCCL ? nccl_load() : GSYNC_OK;
    return status == GSYNC_OK ? status : FAIL(status, "GRADSYNC_DEVICE_PATH=nccl: %s", gsync_last_error());
}
