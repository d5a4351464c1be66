/* Starts this host's ranks and supervises them until they have ended. */
#ifndef CLI_RUN_LAUNCH_H
#define CLI_RUN_LAUNCH_H

#include <stdbool.h>

enum { LAUNCH_RANKS_MAX = 4096 };

struct launch_config {
    char **command; /* ends in NULL */
    int ranks;      /* on this host */
    int first_rank, world_size;
    const char *master_addr;
    int master_port; /* 0 for a free one */
    bool bind;       /* give each rank its own cores, if there are enough */
    bool keep_going; /* do not stop the others when a rank fails */
};

/* Returns the config of a job of `ranks` on this host alone. */
struct launch_config launch_here(int ranks, char **command);

/* Runs this program again, with these arguments, as each rank of such a job. */
int launch_self(int ranks, int argc, char **argv);

/* Sets the variable `name` to 32 random hexadecimal digits. */
void set_random_variable(const char *name);

/* Whether the environment gives the ranks a secret. */
bool secret_is_set(void);

/* Returns the exit status of the job. */
int launch_run(const struct launch_config *launch);

#endif
