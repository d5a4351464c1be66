#include "os/loader.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

static bool resolve(struct library *library, void *handle, const char *file) {
    for (size_t i = 0; library->symbols[i]; i++) {
        void *function = dlsym(handle, library->symbols[i]);
        if (!function) {
            snprintf(library->problem, LOADER_TEXT_MAX, "%s is too old: it lacks %s", file,
                     library->symbols[i]);
            return false;
        }
        memcpy((char *)library->table + i * sizeof function, &function, sizeof function);
    }
    library->problem[0] = 0;
    return true;
}

/* A copy that the program has loaded already comes first: it suits the program's other libraries. */
static void search(struct library *library) {
    for (int loaded_only = 1; loaded_only >= 0; loaded_only--)
        for (const char *const *file = library->files; *file; file++) {
            void *handle = dlopen(*file, RTLD_NOW | RTLD_LOCAL | (loaded_only ? RTLD_NOLOAD : 0));
            if (handle && resolve(library, handle, *file)) return;
            if (!handle && !loaded_only && !library->problem[0])
                snprintf(library->problem, LOADER_TEXT_MAX, "%s", dlerror());
        }
}

gsync_status library_load(struct library *library) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!library->tried) search(library);
    library->tried = true;
    pthread_mutex_unlock(&lock);
    if (!library->problem[0]) return GSYNC_OK;
    return FAIL(GSYNC_ERR_UNSUPPORTED, "cannot load %s: %s", library->title, library->problem);
}
