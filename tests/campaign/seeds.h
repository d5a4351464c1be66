/* Runs a range of seeds on several processes, for a program whose arguments are [FIRST_SEED [RUNS
 * [AT_ONCE]]]. */
#ifndef CAMPAIGN_SEEDS_H
#define CAMPAIGN_SEEDS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Returns zeroes that this process shares with all that it forks. */
void *shared_zeroes(size_t bytes);

/* Calls `work` in each process, and returns 0, 1 if one failed, or else EXIT_SKIPPED if one was skipped.
 * `runs` and `at_once` are the defaults of the arguments. */
int seeds_run(int argc, char **argv, uint64_t runs, uint64_t at_once, void (*work)(void));

/* Takes a seed that no process has had yet, and returns false when there is none. */
bool seeds_next(uint64_t *seed);

#endif
