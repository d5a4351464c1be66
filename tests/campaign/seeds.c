#include "campaign/seeds.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/ranks.h"

static _Atomic uint64_t *next_seed;
static uint64_t end_seed;

void *shared_zeroes(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

bool seeds_next(uint64_t *seed) { return (*seed = (*next_seed)++) < end_seed; }

static uint64_t argument(int argc, char **argv, int index, uint64_t fallback) {
    if (index >= argc) return fallback;
    char *end;
    uint64_t value = strtoull(argv[index], &end, 10);
    if (end > argv[index] && !*end && (value > 0 || index == 1) && value < INT32_MAX) return value;
    fprintf(stderr, "usage: %s [FIRST_SEED [RUNS [AT_ONCE]]]\n", argv[0]);
    exit(2);
}

int seeds_run(int argc, char **argv, uint64_t runs, uint64_t at_once, void (*work)(void)) {
    next_seed = shared_zeroes(sizeof *next_seed);
    *next_seed = argument(argc, argv, 1, 0);
    end_seed = *next_seed + argument(argc, argv, 2, runs);
    for (uint64_t left = argument(argc, argv, 3, at_once); left > 0; left--) {
        pid_t worker = fork();
        CHECK(worker >= 0);
        if (worker > 0) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        work();
        exit(0);
    }
    bool failed = false, skipped = false;
    for (int status; wait(&status) > 0;) {
        if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED) skipped = true;
        else failed |= status != 0;
    }
    return failed ? 1 : skipped ? EXIT_SKIPPED : 0;
}
