#include "support/ranks.h"

#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

enum { RANKS_MAX = 256, LIMIT_S = 120, FIRST_PORT = 12000, PORTS = 8000 };

struct runner {
    struct rank self;
    void (*body)(struct rank *self);
    bool no_group;
};

static _Thread_local int this_rank = -1;

void rank_failed(const char *file, int line, const char *what, const char *detail) {
    fprintf(stderr, "%s:%d: rank %d: %s\n    last error: %s\n", file, line, this_rank, what, detail);
    _exit(1);
}

void rank_expect_error(const char *file, int line, const char *what, gsync_status got, gsync_status wanted,
                       const char *words) {
    if (got == wanted && strstr(gsync_last_error(), words)) return;
    char text[1024];
    snprintf(text, sizeof text, "%s gave \"%s\", not \"%s\" with \"%s\"", what, gsync_status_name(got),
             gsync_status_name(wanted), words);
    rank_failed(file, line, text, gsync_last_error());
}

void meet_outside(struct rank *self) {
    _Atomic int *arrivals = (_Atomic int *)((char *)self->shared + RANKS_SHARED_BYTES) - 1;
    int everybody = (atomic_fetch_add(arrivals, 1) / self->size + 1) * self->size;
    while (atomic_load(arrivals) < everybody) clock_sleep(NS_PER_MS / 4);
}

/* Tests that run at once must not pick the same port, so the last one stays bound. */
int free_port(void) {
    static int held = -1;
    uint64_t seed = (uint64_t)clock_ns() ^ (uint64_t)getpid() << 32;
    for (int attempt = 0; attempt < 1000; attempt++) {
        int port = FIRST_PORT + (int)random_below(&seed, PORTS),
            fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
        address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        if (bind(fd, (struct sockaddr *)&address, sizeof address) != 0) {
            close(fd);
            continue;
        }
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        if (held >= 0) close(held);
        held = fd;
        return port;
    }
    return -1;
}

static void *run_rank(void *argument) {
    struct runner *runner = argument;
    this_rank = runner->self.rank;
    if (!runner->no_group) CHECK_OK(gsync_group_create(&runner->self.config, &runner->self.group));
    runner->body(&runner->self);
    gsync_group_destroy(runner->self.group);
    return NULL;
}

static pid_t start_process(struct runner *runners, int count) {
    fflush(NULL);
    pid_t pid = fork();
    if (pid != 0) return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* cmocka's handlers would jump back into the parent's test. */
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS};
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++) signal(crashes[i], SIG_DFL);
    pthread_t threads[RANKS_MAX];
    for (int i = 1; i < count; i++) CHECK(pthread_create(&threads[i], NULL, run_rank, &runners[i]) == 0);
    run_rank(&runners[0]);
    for (int i = 1; i < count; i++) pthread_join(threads[i], NULL);
    exit(0);
}

/* Returns how many ended otherwise than expected. After the first, the others get two seconds to say more. */
static int reap(pid_t *pids, int count, uint64_t killed) {
    int64_t deadline = clock_ns() + LIMIT_S * NS_PER_S;
    int failures = 0;
    for (int left = count; left > 0; clock_sleep(NS_PER_MS)) {
        for (int i = 0; i < count; i++) {
            int status;
            if (!pids[i]) continue;
            bool overdue = clock_ns() > deadline;
            if (overdue) kill(pids[i], SIGKILL);
            if (waitpid(pids[i], &status, overdue ? 0 : WNOHANG) != pids[i]) continue;
            pids[i] = 0, left--;
            if (!overdue && (i < 64 && killed >> i & 1 ? WIFSIGNALED(status) : status == 0)) continue;
            fprintf(stderr, "process %d %s (wait status %#x)\n", i, overdue ? "was stuck" : "failed", status);
            if (failures++ == 0 && !overdue) deadline = clock_ns() + 2 * NS_PER_S;
        }
    }
    return failures;
}

void *run_ranks(struct ranks ranks, void (*body)(struct rank *self)) {
    static void *shared;
    if (shared) munmap(shared, RANKS_SHARED_BYTES);
    shared = mmap(NULL, RANKS_SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED && ranks.size <= RANKS_MAX);

    gsync_group_config config = ranks.config;
    config.size = sizeof config;
    config.world_size = ranks.size;
    if (!config.master_addr) config.master_addr = "127.0.0.1";
    if (!config.master_port) config.master_port = free_port();
    if (!config.timeout_ms) config.timeout_ms = 60000;

    static struct runner runners[RANKS_MAX];
    for (config.rank = 0; config.rank < ranks.size; config.rank++) {
        struct rank self = {config.rank, ranks.size, NULL, config, ranks.context, shared};
        runners[config.rank] = (struct runner){self, body, ranks.no_group};
    }
    pid_t pids[RANKS_MAX];
    int processes = ranks.threads ? 1 : ranks.size;
    for (int i = 0; i < processes; i++) {
        pids[i] = start_process(&runners[i], ranks.threads ? ranks.size : 1);
        assert_true(pids[i] > 0);
    }
    assert_int_equal(reap(pids, processes, ranks.killed), 0);
    return shared;
}
