/* A store on the name service of a PMIx launcher such as Open MPI's mpirun, through the PMIx library that
 * comes with it. The few types here follow the PMIx standard's ABI, so that building needs no PMIx header. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/types.h"
#include "bootstrap/store/store.h"
#include "os/loader.h"

enum { PMIX_OK = 0, PMIX_NOT_FOUND = -46, PMIX_UINT32 = 14, PMIX_BYTE_OBJECT = 27 };

static const uint32_t PMIX_ALL_RANKS = UINT32_MAX - 1;

struct pmix_process {
    char space[256];
    uint32_t rank;
};

struct pmix_value {
    uint16_t type;
    struct {
        char *bytes;
        size_t size;
        void *rest; /* pads to the size of the union's largest member */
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

#define PMIX_FUNCTIONS(X)                                                                             \
    X(init, PMIx_Init, int, (struct pmix_process * self, struct pmix_info * info, size_t infos))      \
    X(finalize, PMIx_Finalize, int, (const struct pmix_info *info, size_t infos))                     \
    X(get, PMIx_Get, int,                                                                             \
      (const struct pmix_process *about, const char *key, const struct pmix_info *info, size_t infos, \
       struct pmix_value **value))                                                                    \
    X(publish, PMIx_Publish, int, (const struct pmix_info *info, size_t infos))                       \
    X(lookup, PMIx_Lookup, int,                                                                       \
      (struct pmix_found * found, size_t count, const struct pmix_info *info, size_t infos))

static struct {
    PMIX_FUNCTIONS(DECLARE_FUNCTION)
    struct pmix_process self;
    pid_t holder; /* the process that keeps PMIx initialized until exit, or 0 */
} pmix;

static struct library library = {LIBRARY_FIELDS("PMIx", PMIX_FUNCTIONS, pmix, "libpmix.so.2"),
                                 .belongs_to_mpi = true};

/* mpirun takes a rank that exits without finalizing for crashed. */
static void finalize_at_exit(void) {
    if (pmix.holder == getpid()) pmix.finalize(NULL, 0);
}

static void finalize(__attribute__((unused)) struct store *store) { pmix.finalize(NULL, 0); }

/* PMIx counts its users, and the program may start MPI later. Open MPI 4 then fails if PMIx has ever been
 * finalized, and Open MPI 5 fails if it is still initialized. So we keep it until exit under version 4, and
 * only while a store is open under version 5. */
static bool must_stay_initialized(void) {
    const char *version = getenv("OMPI_VERSION");
    return !version || strtol(version, NULL, 10) < 5;
}

static int initialize(struct store *store) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    int failure = pmix.holder ? PMIX_OK : pmix.init(&pmix.self, NULL, 0);
    if (!failure && !must_stay_initialized()) store->finalize = finalize;
    else if (!failure && !pmix.holder) pmix.holder = getpid(), atexit(finalize_at_exit);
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
    bool loaded = library_load(&library) == GSYNC_OK;
    int failure = loaded ? initialize(store) : PMIX_OK;
    if (loaded && !failure) return GSYNC_OK;
    char cause[LOADER_TEXT_MAX];
    snprintf(cause, sizeof cause, "PMIx_Init returned %d", failure);
    return FAIL(GSYNC_ERR_UNSUPPORTED,
                "mpirun cannot be asked where rank 0 is (%s): put its libpmix on LD_LIBRARY_PATH, or pass "
                "MASTER_ADDR, MASTER_PORT and GRADSYNC_SECRET with -x",
                failure ? cause : library.problem);
}

/* Returns a number that the launcher keeps about the whole launch, or 0. */
static uint32_t get_number(const char *key) {
    struct pmix_process launch = pmix.self;
    launch.rank = PMIX_ALL_RANKS;
    struct pmix_value *value = NULL;
    uint32_t number = 0;
    if (pmix.get(&launch, key, NULL, 0, &value) != PMIX_OK || !value) return 0;
    if (value->type == PMIX_UINT32) memcpy(&number, &value->data, sizeof number);
    free(value);
    return number;
}

gsync_status pmix_ask_size(struct launch_size *size) {
    /* Without a namespace there is no server, and PMIx would start as a launch of its own. */
    if (!getenv("PMIX_NAMESPACE")) return FAIL(GSYNC_ERR_UNSUPPORTED, "PMIX_NAMESPACE is not set");
    TRY(library_load(&library));
    struct store store = {0};
    int failure = initialize(&store);
    if (failure) return FAIL(GSYNC_ERR_UNSUPPORTED, "PMIx_Init returned %d", failure);
    *size = (struct launch_size){get_number("pmix.job.size"), get_number("pmix.local.size")};
    if (store.finalize) store.finalize(&store);
    return size->all ? GSYNC_OK : FAIL(GSYNC_ERR_UNSUPPORTED, "PMIx does not give it");
}
