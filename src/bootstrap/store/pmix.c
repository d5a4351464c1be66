/* The name service of Open MPI's mpirun, through the PMIx library that comes with it. The few types here
 * follow the PMIx standard's ABI, so that building needs no header. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/types.h"
#include "bootstrap/store/store.h"

enum { PMIX_OK = 0, PMIX_NOT_FOUND = -46, PMIX_BYTE_OBJECT = 27 };

struct pmix_process {
    char space[256];
    uint32_t rank;
};

struct pmix_value {
    uint16_t type;
    struct {
        char *bytes;
        size_t size;
        void *rest; /* of the union's largest member */
    } data;
};

struct pmix_info {
    char key[512];
    uint32_t flags;
    struct pmix_value value;
};

struct pmix_found {
    struct pmix_process publisher;
    char key[512];
    struct pmix_value value;
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static struct {
    int (*init)(struct pmix_process *self, struct pmix_info *info, size_t infos);
    int (*finalize)(const struct pmix_info *info, size_t infos);
    int (*publish)(const struct pmix_info *info, size_t infos);
    int (*lookup)(struct pmix_found *found, size_t count, const struct pmix_info *info, size_t infos);
    pid_t holder; /* the process that keeps it running until exit, or 0 */
    char obstacle[256];
} pmix;

/* The copy that the program's own MPI has loaded, or else the one beside mpirun, or else the system's. */
static void *open_library(void) {
    static const char NAME[] = "libpmix.so.2";
    char folder[SETTING_TEXT_MAX], path[SETTING_TEXT_MAX + sizeof NAME];
    void *library = dlopen(NAME, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
    if (!library && environment_text("OMPI_LIBDIR_LOC", folder) == GSYNC_OK && *folder) {
        snprintf(path, sizeof path, "%s/%s", folder, NAME);
        library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    }
    return library ? library : dlopen(NAME, RTLD_NOW | RTLD_GLOBAL); /* its plug-ins need its symbols */
}

static bool find(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

static void load(void) {
    void *library = open_library();
    if (!library || !find(library, "PMIx_Init", &pmix.init) ||
        !find(library, "PMIx_Finalize", &pmix.finalize) || !find(library, "PMIx_Publish", &pmix.publish) ||
        !find(library, "PMIx_Lookup", &pmix.lookup))
        snprintf(pmix.obstacle, sizeof pmix.obstacle, "%s", dlerror());
}

/* mpirun takes a rank that ends without this for crashed. */
static void leave_at_exit(void) {
    if (pmix.holder == getpid()) pmix.finalize(NULL, 0);
}

static void leave(__attribute__((unused)) struct store *store) { pmix.finalize(NULL, 0); }

/* PMIx counts its users, and MPI may start later. Open MPI 4 fails then if PMIx has ever been finalized, and
 * Open MPI 5 if it is running. So the first has it until exit, and the second only while a store is open. */
static bool must_stay(void) {
    const char *version = getenv("OMPI_VERSION");
    return !version || strtol(version, NULL, 10) < 5;
}

static int enter(struct store *store) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    int failure = pmix.holder ? PMIX_OK : pmix.init(&(struct pmix_process){0}, NULL, 0);
    if (!failure && !must_stay()) store->leave = leave;
    else if (!failure && !pmix.holder) pmix.holder = getpid(), atexit(leave_at_exit);
    pthread_mutex_unlock(&lock);
    return failure;
}

static gsync_status publish(__attribute__((unused)) void *context, const char *key, const void *value,
                            size_t bytes) {
    struct pmix_info info = {.value = {PMIX_BYTE_OBJECT, {(char *)value, bytes, NULL}}};
    snprintf(info.key, sizeof info.key, "%s", key);
    int failure = pmix.publish(&info, 1);
    return failure ? FAIL(GSYNC_ERR_SYSTEM, "PMIx_Publish returned %d", failure) : GSYNC_OK;
}

static gsync_status look_up(__attribute__((unused)) void *context, const char *key, void *value,
                            size_t capacity, size_t *bytes) {
    struct pmix_found found = {0};
    snprintf(found.key, sizeof found.key, "%s", key);
    int failure = pmix.lookup(&found, 1, NULL, 0);
    if (failure != PMIX_OK && failure != PMIX_NOT_FOUND)
        return FAIL(GSYNC_ERR_SYSTEM, "PMIx_Lookup returned %d", failure);
    *bytes = 0;
    if (failure || found.value.type != PMIX_BYTE_OBJECT || !found.value.data.bytes) return GSYNC_OK;
    *bytes = found.value.data.size;
    memcpy(value, found.value.data.bytes, min_size(*bytes, capacity));
    free(found.value.data.bytes);
    return GSYNC_OK;
}

gsync_status store_open_pmix(struct store *store) {
    store->keys = (gsync_store){sizeof store->keys, store, publish, look_up};
    store->name = "mpirun's name service";
    pthread_once(&once, load);
    int failure = *pmix.obstacle ? PMIX_OK : enter(store);
    if (!*pmix.obstacle && !failure) return GSYNC_OK;
    char cause[sizeof pmix.obstacle];
    snprintf(cause, sizeof cause, "PMIx_Init returned %d", failure);
    return FAIL(GSYNC_ERR_UNSUPPORTED,
                "mpirun cannot be asked where rank 0 is (%s): put its libpmix on LD_LIBRARY_PATH, or pass "
                "MASTER_ADDR, MASTER_PORT and GRADSYNC_SECRET with -x",
                failure ? cause : pmix.obstacle);
}
