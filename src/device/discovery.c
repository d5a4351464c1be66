/* Device discovery. Each backend is queried once, when it is first needed, so a program that uses only the
 * host never starts a driver. */
#include <stdio.h>
#include <string.h>

#include "base/sized.h"
#include "device/backend.h"

const struct device_backend *device_backend_of(gsync_device_backend backend) {
    static const struct device_backend *const BACKENDS[DEVICE_BACKENDS] = {&HOST_BACKEND, &OPENCL_BACKEND,
                                                                           &CUDA_BACKEND};
    return (unsigned)backend < DEVICE_BACKENDS ? BACKENDS[backend] : NULL;
}

static void discover(gsync_device_backend backend, struct device_inventory *inventory) {
    struct saved_error earlier; /* a missing driver must not replace the caller's last error */
    error_save(GSYNC_ERR_STATE, &earlier);
    if (device_backend_of(backend)->discover(inventory) != GSYNC_OK) {
        inventory->count = 0;
        snprintf(inventory->report, BACKEND_REPORT_MAX, "%s", gsync_last_error());
    }
    error_restore(&earlier);
    for (int i = 0; i < inventory->count; i++) {
        inventory->infos[i].size = sizeof(gsync_device_info);
        inventory->infos[i].backend = backend;
        inventory->infos[i].ordinal = i;
    }
}

static const struct device_inventory *inventory_of(gsync_device_backend backend) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct device_inventory found[DEVICE_BACKENDS];
    pthread_mutex_lock(&lock);
    if (!found[backend].report[0]) discover(backend, &found[backend]);
    pthread_mutex_unlock(&lock);
    return &found[backend];
}

int device_hardware(gsync_device_backend backend, const gsync_device_info **infos) {
    const struct device_inventory *inventory = inventory_of(backend);
    *infos = inventory->infos;
    return inventory->count;
}

const char *gsync_device_backend_name(gsync_device_backend backend) {
    return device_backend_of(backend) ? device_backend_of(backend)->name : "unknown";
}

int gsync_device_backend_count(gsync_device_backend backend) {
    return device_backend_of(backend) ? inventory_of(backend)->count : 0;
}

const char *gsync_device_backend_report(gsync_device_backend backend) {
    return device_backend_of(backend) ? inventory_of(backend)->report : "no such backend";
}

/* An NVIDIA GPU shows up in both OpenCL and CUDA, and is listed only under CUDA. */
static bool is_listed(const gsync_device_info *info) {
    if (info->backend != GSYNC_DEVICE_OPENCL) return true;
    const struct device_inventory *cuda = inventory_of(GSYNC_DEVICE_CUDA);
    for (int i = 0; i < cuda->count; i++)
        if (memcmp(cuda->infos[i].uuid, info->uuid, UUID_BYTES) == 0) return false;
    return true;
}

static const gsync_device_info *listed_at(int index) {
    for (int backend = DEVICE_BACKENDS - 1; backend >= 0; backend--) {
        const struct device_inventory *inventory = inventory_of(backend);
        for (int i = 0; i < inventory->count; i++)
            if (is_listed(&inventory->infos[i]) && index-- == 0) return &inventory->infos[i];
    }
    return NULL;
}

int gsync_device_count(void) {
    int count = 0;
    while (listed_at(count)) count++;
    return count;
}

gsync_status gsync_device_describe(int index, gsync_device_info *info) {
    const gsync_device_info *listed = listed_at(index);
    if (!listed)
        return FAIL(GSYNC_ERR_ARGUMENT, "there is no device %d: this host has %d", index,
                    gsync_device_count());
    gsync_device_config config = {
        .size = sizeof config, .backend = listed->backend, .ordinal = listed->ordinal};
    gsync_device *device;
    /* A GPU that another process holds exclusively cannot be opened, but can still be described. */
    if (!device_backend_of(listed->backend)->free_bytes || gsync_device_create(&config, &device) != GSYNC_OK)
        return sized_write("gsync_device_info", listed, sizeof *listed, info);
    gsync_status status = gsync_device_get_info(device, info);
    gsync_device_destroy(device);
    return status;
}
