#include "transport/mpi/library.h"

#include <dlfcn.h>
#include <pthread.h>

#include "base/array.h"
#include "base/backoff.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/types.h"
#include "os/fd.h"
#include "os/loader.h"

/* TEXT_MAX is the longest text that either family of MPI writes. */
enum { TEXT_MAX = 8192, THREAD_SERIALIZED = 2 };

enum mpi_abi { ABI_OPEN_MPI = 1, ABI_MPICH = 2 };

static const struct {
    const char *name;
    enum mpi_abi abi;
} FILES[] = {{"libmpi.so.40", ABI_OPEN_MPI},
             {"libmpi.so.12", ABI_MPICH},
             {"libmpich.so.12", ABI_MPICH},
             {"libmpi_cray.so.12", ABI_MPICH}};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    struct mpi api;
    char name[MPI_NAME_MAX];         /* "" until it is loaded */
    mpi_handle (*from_fortran)(int); /* NULL where a handle is its own number */
    mpi_handle null_comm;            /* Open MPI's */
    uint64_t starter;                /* the process in which we started it */
    bool rank_was_lost;
    struct mpi_user *users;
    void **abandoned;
    size_t abandoned_count, abandoned_capacity;
} state;

const struct mpi *mpi_api(void) { return &state.api; }

#define NAME_MPI_FUNCTION(name, parameters) "MPI_" #name,
static const struct library MPI = {.symbols = (const char *const[]){MPI_FUNCTIONS(NAME_MPI_FUNCTION) NULL},
                                   .table = &state.api,
                                   .belongs_to_mpi = true};

/* Returns the ABIs that suit the launcher. A library of another family would take each rank for a job of its
 * own, or abort. */
static enum mpi_abi launcher_abis(void) {
    if (getenv("OMPI_COMM_WORLD_SIZE")) return ABI_OPEN_MPI;
    return getenv("PMI_SIZE") || getenv("PMI_PORT") ? ABI_MPICH : ABI_OPEN_MPI | ABI_MPICH;
}

static void *open_loaded(void) {
    void *library = library_open(&MPI, NULL, LIBRARY_LOADED);
    if (!library_find(&MPI, library, "MPI_Init_thread", &(void *){NULL})) library = NULL;
    for (size_t i = 0; i < COUNT_OF(FILES) && !library; i++)
        library = library_open(&MPI, FILES[i].name, LIBRARY_LOADED);
    return library;
}

static gsync_status open_new(void **library) {
    char file[SETTING_TEXT_MAX];
    TRY(setting_text(SETTING_MPI_LIBRARY, file));
    if (*file && !(*library = library_open(&MPI, file, LIBRARY_INSTALLED)))
        return FAIL(GSYNC_ERR_UNSUPPORTED, "cannot load GRADSYNC_MPI_LIBRARY: %s", dlerror());
    if (!*library) *library = library_open(&MPI, FILES[0].name, LIBRARY_BESIDE_MPIRUN);
    for (size_t i = 0; i < COUNT_OF(FILES) && !*library; i++)
        if (FILES[i].abi & launcher_abis()) *library = library_open(&MPI, FILES[i].name, LIBRARY_INSTALLED);
    if (*library) return GSYNC_OK;
    return FAIL(GSYNC_ERR_UNSUPPORTED,
                "no MPI library was found%s: set GRADSYNC_MPI_LIBRARY to the path of libmpi.so",
                launcher_abis() == (ABI_OPEN_MPI | ABI_MPICH) ? "" : " that suits this launcher");
}

/* MPICH's mpi.h defines MPI_DUP_FN as the function MPIR_Dup_fn, so every library that runs MPICH's programs
 * exports it, whatever its vendor calls it. MPI 5 adds a third set of constants, which MPICH offers in a
 * library of its own. */
static bool has_mpich_constants(void *library) {
    int (*abi_version)(int *, int *), major = -1, minor;
    if (library_find(&MPI, library, "MPI_Abi_get_version", &abi_version)) abi_version(&major, &minor);
    return major < 0 && library_find(&MPI, library, "MPIR_Dup_fn", &(void *){NULL});
}

static gsync_status bind_constants(void *library) {
    struct mpi *api = &state.api;
    if (library_find(&MPI, library, "ompi_mpi_comm_world", &api->world)) {
        library_find(&MPI, library, "ompi_mpi_byte", &api->byte);
        library_find(&MPI, library, "ompi_mpi_errors_return", &api->errors_return);
        library_find(&MPI, library, "ompi_mpi_comm_null", &state.null_comm);
        library_find(&MPI, library, "MPI_Comm_f2c", &state.from_fortran);
        return GSYNC_OK;
    }
    api->world = 0x44000000;
    api->byte = 0x4c00010d;
    api->errors_return = 0x54000001;
    api->tag_limit_key = 0x64400001;
    if (has_mpich_constants(library)) return GSYNC_OK;
    return FAIL(GSYNC_ERR_UNSUPPORTED, "the MPI library has neither Open MPI's nor MPICH's binary interface");
}

/* Keeps the first line or clause of the version as the library's name, with single spaces. */
static void keep_name(const char *version) {
    size_t length = 0;
    for (const char *c = version; !strchr(",\n", *c) && length < MPI_NAME_MAX - 1; c++)
        if (!strchr(" \t", *c) || !strchr(" \t", c[1])) state.name[length++] = *c == '\t' ? ' ' : *c;
}

static gsync_status load(void) {
    if (*state.name) return GSYNC_OK;
    void *library = open_loaded();
    if (!library) TRY(open_new(&library));
    const char *missing = library_bind(&MPI, library);
    if (missing)
        return FAIL(GSYNC_ERR_UNSUPPORTED, "the MPI library lacks %s: MPI 3 or later is needed", missing);
    TRY(bind_constants(library));
    char version[TEXT_MAX] = "";
    state.api.Get_library_version(version, &(int){0});
    keep_name(version);
    return GSYNC_OK;
}

gsync_status mpi_describe(char name[MPI_NAME_MAX]) {
    pthread_mutex_lock(&lock);
    gsync_status status = load();
    memcpy(name, state.name, MPI_NAME_MAX);
    return mpi_unlock(status);
}

static bool is_true(int (*query)(int *flag)) {
    int flag = 0;
    query(&flag);
    return flag;
}

gsync_status mpi_lock(void) {
    pthread_mutex_lock(&lock);
    if (!is_true(state.api.Finalized)) return GSYNC_OK;
    pthread_mutex_unlock(&lock);
    return FAIL(GSYNC_ERR_STATE, "the program has called MPI_Finalize, so MPI can carry nothing more");
}

gsync_status mpi_unlock(gsync_status status) {
    pthread_mutex_unlock(&lock);
    return status;
}

gsync_status mpi_check(const char *name, int code) {
    if (code == 0) return GSYNC_OK;
    char text[TEXT_MAX] = "";
    state.api.Error_string(code, text, &(int){0});
    return FAIL(GSYNC_ERR_PEER, "MPI_%s failed: %.500s", name, text);
}

static void note_status(const struct mpi_user *user) {
    gsync_status status = atomic_load(user->status);
    state.rank_was_lost |= status == GSYNC_ERR_PEER || status == GSYNC_ERR_TIMEOUT;
}

/* A rank that ends without MPI_Finalize makes mpirun end the others, which is right after a failure. */
static void finalize_at_exit(int exit_status, __attribute__((unused)) void *context) {
    if (state.starter != process_token() || exit_status != 0 || mpi_lock() != GSYNC_OK) return;
    for (const struct mpi_user *user = state.users; user; user = user->next) note_status(user);
    if (!state.rank_was_lost) state.api.Finalize();
    mpi_unlock(GSYNC_OK);
}

static gsync_status start(void) {
    TRY(load());
    if (is_true(state.api.Initialized)) return GSYNC_OK;
    TRY(MPI_CALL(Init_thread, NULL, NULL, THREAD_SERIALIZED, &(int){0}));
    state.starter = process_token();
    on_exit(finalize_at_exit, NULL);
    return GSYNC_OK;
}

gsync_status mpi_start(void) {
    pthread_mutex_lock(&lock);
    return mpi_unlock(start());
}

static gsync_status find_communicator(int number, mpi_handle *comm) {
    if (*state.name || open_loaded()) TRY(load());
    if (!*state.name || !is_true(state.api.Initialized) || is_true(state.api.Finalized))
        return FAIL(GSYNC_ERR_STATE, "a communicator can be used only between MPI_Init and MPI_Finalize");
    *comm = state.from_fortran ? state.from_fortran(number) : (unsigned)number;
    /* MPI would abort on a bad handle, so this checks it first. An MPICH handle holds its storage class,
     * which is 0 for null, and then its type. */
    bool valid =
        state.from_fortran ? *comm && *comm != state.null_comm : *comm >> 30 != 0 && (*comm >> 26 & 15) == 1;
    if (valid) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "comm is %d, which is null or no communicator: pass MPI_Comm_c2f(comm)",
                number);
}

gsync_status mpi_communicator(int number, mpi_handle *comm) {
    pthread_mutex_lock(&lock);
    return mpi_unlock(find_communicator(number, comm));
}

static gsync_status check_wait(struct mpi_wait *wait) {
    if (wait->health && health_error(wait->health) != GSYNC_OK)
        TRY(watchdog_check(wait->health, &(struct call_signature){.kind = CALL_OPEN}, NO_RANK,
                           &wait->watchdog));
    gsync_status status = deadline_poll(&wait->deadline, NULL, 0, 0);
    return status == GSYNC_OK ? status : FAIL(status, "%s: %s", wait->what, gsync_last_error());
}

gsync_status mpi_await(mpi_handle *request, struct mpi_wait *wait) {
    for (struct backoff backoff = {.wait_policy = WAIT_OVERSUBSCRIBED};;) {
        int done = 0;
        TRY(MPI_CALL(Test, request, &done, &(struct mpi_status){0}));
        if (done) return GSYNC_OK;
        pthread_mutex_unlock(&lock);
        gsync_status status = check_wait(wait);
        if (!backoff_spin(&backoff)) clock_sleep(backoff_nap(&backoff));
        pthread_mutex_lock(&lock);
        state.rank_was_lost |= status != GSYNC_OK;
        TRY(status);
    }
}

void mpi_abandon(void *memory) {
    if (ARRAY_RESERVE(state.abandoned, state.abandoned_capacity, state.abandoned_count + 1))
        state.abandoned[state.abandoned_count++] = memory;
}

void mpi_add_user(struct mpi_user *user) {
    pthread_mutex_lock(&lock);
    user->next = state.users;
    state.users = user;
    pthread_mutex_unlock(&lock);
}

void mpi_remove_user(struct mpi_user *user) {
    pthread_mutex_lock(&lock);
    note_status(user);
    struct mpi_user **at = &state.users;
    while (*at != user) at = &(*at)->next;
    *at = user->next;
    pthread_mutex_unlock(&lock);
}
