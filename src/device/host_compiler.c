/* Run-time compilation for the host backend. The system's C compiler builds a user's kernels into a shared
 * object in a temporary folder, which is removed once the object is loaded. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/backend.h"

enum { C_FILE, SO_FILE, LOG_FILE, FILES, PATH_BYTES = PATH_MAX + 16 };

static gsync_status write_source(const char *path, const char *text) {
    FILE *file = fopen(path, "we");
    if (!file) return FAIL_ERRNO("cannot create %s", path);
    bool written = fputs(text, file) >= 0;
    return fclose(file) == 0 && written ? GSYNC_OK : FAIL_ERRNO("cannot write %s", path);
}

/* The compiler runs through the shell, because CC may be a command with arguments. The caller judges
 * success by whether the object exists, since the exit status is lost in a program that ignores SIGCHLD. */
static gsync_status run_compiler(char paths[FILES][PATH_BYTES], bool exact) {
    static char command[] =
        "exec ${CC:-cc} -std=gnu11 -O3 -march=native -fno-math-errno -fno-strict-aliasing -fPIC -shared "
        "-Werror=implicit-function-declaration -ffp-contract=$1 -o \"$2\" \"$3\" -lm </dev/null >\"$4\" 2>&1";
    char *arguments[] = {"sh",           "-c",          command,         "sh", exact ? "off" : "fast",
                         paths[SO_FILE], paths[C_FILE], paths[LOG_FILE], NULL};
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    pid_t child;
    int failure = posix_spawn(&child, "/bin/sh", NULL, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    if (failure) {
        errno = failure;
        return FAIL_ERRNO("cannot start the C compiler");
    }
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
    return GSYNC_OK;
}

static gsync_status fail_with_log(const char *path) {
    char log[ERROR_TEXT_MAX] = "";
    FILE *file = fopen(path, "re");
    if (file) {
        log[fread(log, 1, sizeof log - 1, file)] = 0;
        fclose(file);
    }
    return FAIL(GSYNC_ERR_DEVICE, "the source does not compile:\n%s", log);
}

static gsync_status compile_in(char paths[FILES][PATH_BYTES], gsync_program *program, const char *text,
                               bool exact) {
    TRY(write_source(paths[C_FILE], text));
    TRY(run_compiler(paths, exact));
    if (access(paths[SO_FILE], F_OK) != 0) return fail_with_log(paths[LOG_FILE]);
    program->native = dlopen(paths[SO_FILE], RTLD_NOW | RTLD_LOCAL);
    char name[ENTRY_NAME_MAX];
    bool loaded = program->native != NULL;
    for (int k = 0; k < program->kernel_count && loaded; k++)
        loaded = (program->kernels[k] = dlsym(program->native, entry_name(program, k, name))) != NULL;
    return loaded ? GSYNC_OK : FAIL(GSYNC_ERR_DEVICE, "cannot load the compiled kernels: %s", dlerror());
}

gsync_status host_compile(gsync_program *program, const char *text, bool exact) {
    static const char *const NAMES[FILES] = {"kernel.c", "kernel.so", "log"};
    const char *temporary = getenv("TMPDIR");
    char folder[PATH_MAX], paths[FILES][PATH_BYTES];
    snprintf(folder, sizeof folder, "%s/gradsync-XXXXXX", temporary && *temporary ? temporary : "/tmp");
    if (!mkdtemp(folder)) return FAIL_ERRNO("cannot create %s to compile in (set TMPDIR)", folder);
    for (int f = 0; f < FILES; f++) snprintf(paths[f], PATH_BYTES, "%s/%s", folder, NAMES[f]);
    gsync_status status = compile_in(paths, program, text, exact);
    for (int f = 0; f < FILES; f++) unlink(paths[f]);
    rmdir(folder);
    return status;
}

void host_unload(gsync_program *program) { dlclose(program->native); }
