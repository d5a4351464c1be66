/* Carries out scripts, one at a time, on hosts of its own. */
#ifndef CAMPAIGN_RUN_H
#define CAMPAIGN_RUN_H

#include "campaign/script.h"

/* What the campaign saw from outside the ranks. */
struct observation {
    int64_t struck_at;
    bool hung;
    bool crashed; /* a rank or mpirun ended badly, and not by the campaign's hand */
    int files_left;
};

struct site;

/* Moves this process to a /dev/shm of its own. Exits with EXIT_SKIPPED where namespaces cannot be made. */
struct site *site_open(void);
void site_close(struct site *site);

bool way_is_installed(enum way way);

/* Returns the board, which is valid until the next run. */
const struct board *site_run(struct site *site, const struct script *script, struct observation *seen);

#endif
