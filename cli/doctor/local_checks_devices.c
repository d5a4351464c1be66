/* Checks GRADSYNC_DEVICE_PATH, and that the libraries of the path that it names can be loaded. */
#include "base/error.h"
#include "doctor/local_checks.h"
#include "exchange/path.h"

gsync_status vet_device_path(void) {
    int64_t path;
    TRY(setting_resolve(SETTING_DEVICE_PATH, "config.path", 0, &path));
    gsync_status status = device_paths_load((gsync_device_path)path);
    if (status == GSYNC_OK) return GSYNC_OK;
    return FAIL(status, "GRADSYNC_DEVICE_PATH=%s: %s", gsync_device_path_name((gsync_device_path)path),
                gsync_last_error());
}
