/* Run-time compilation of CUDA kernels with NVRTC. */
#include <stdio.h>
#include <stdlib.h>

#include "device/backend.h"
#include "device/cuda_api.h"

enum { ARCHITECTURES_MAX = 128 };

/* Older releases are tried first, because a driver runs their code but not that of a release newer than
 * itself. */
static struct { NVRTC_FUNCTIONS(DECLARE_FUNCTION) } nvrtc;
static struct library library =
    LIBRARY("NVRTC, which compiles CUDA kernels", NVRTC_FUNCTIONS, nvrtc, "libnvrtc.so.12", "libnvrtc.so.13",
            "libnvrtc.so", "/usr/local/cuda/lib64/libnvrtc.so");

static gsync_status check(unsigned code) {
    return code == 0 ? GSYNC_OK : FAIL(GSYNC_ERR_DEVICE, "NVRTC failed: %s", nvrtc.error_text(code));
}

/* Chooses the newest architecture that NVRTC knows and the GPU can run. */
static gsync_status choose_architecture(int capability, int *chosen) {
    int count, known[ARCHITECTURES_MAX];
    TRY(check(nvrtc.architecture_count(&count)));
    *chosen = capability;
    if (count > ARCHITECTURES_MAX) return GSYNC_OK;
    TRY(check(nvrtc.architectures(known)));
    for (int i = 0; i < count && known[i] <= capability; i++) *chosen = known[i];
    return GSYNC_OK;
}

static gsync_status fetch(nvrtcProgram program, unsigned (*size_of)(nvrtcProgram, size_t *),
                          unsigned (*get)(nvrtcProgram, char *), char **bytes) {
    size_t size;
    TRY(check(size_of(program, &size)));
    char *fetched = calloc(size + 1, 1);
    if (!fetched) return FAIL_MEMORY("compiled kernels");
    gsync_status status = check(get(program, fetched));
    if (status == GSYNC_OK) *bytes = fetched;
    else free(fetched);
    return status;
}

/* This builds a cubin if NVRTC knows the GPU. For a newer GPU it builds PTX, which the driver compiles
 * when it loads the module. */
static gsync_status build(nvrtcProgram program, int capability, bool exact, char **image) {
    int architecture;
    TRY(choose_architecture(capability, &architecture));
    bool native = architecture == capability;
    char target[48];
    snprintf(target, sizeof target, "--gpu-architecture=%s_%d", native ? "sm" : "compute", architecture);
    const char *options[] = {target, exact ? "--fmad=false" : "--fmad=true", "--std=c++17",
                             "--disable-warnings"};
    unsigned code = nvrtc.compile(program, sizeof options / sizeof *options, options);
    if (code == 0)
        return fetch(program, native ? nvrtc.cubin_size : nvrtc.ptx_size, native ? nvrtc.cubin : nvrtc.ptx,
                     image);
    char *log;
    TRY(fetch(program, nvrtc.log_size, nvrtc.log, &log));
    error_set(NO_RANK, "the source does not compile:\n%s", *log ? log : nvrtc.error_text(code));
    free(log);
    return GSYNC_ERR_DEVICE;
}

gsync_status nvrtc_compile(const char *text, int capability, bool exact, char **image) {
    TRY(library_load(&library));
    nvrtcProgram program;
    TRY(check(nvrtc.create(&program, text, "dialect", 0, NULL, NULL)));
    gsync_status status = build(program, capability, exact, image);
    nvrtc.destroy(&program);
    return status;
}
