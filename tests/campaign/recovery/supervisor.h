/* Carries out scenarios, one at a time, on hosts of its own. As a cluster's scheduler would, it restarts
 * every rank that ends early. */
#ifndef CAMPAIGN_RECOVERY_SUPERVISOR_H
#define CAMPAIGN_RECOVERY_SUPERVISOR_H

#include "campaign/recovery/scenario.h"

struct supervisor;

/* Exits with EXIT_SKIPPED where namespaces or tap devices cannot be made. */
struct supervisor *supervisor_open(void);
void supervisor_close(struct supervisor *supervisor);

/* Returns the promise that the run broke, or NULL. *logbook is valid until the next run. */
const char *supervisor_run(struct supervisor *supervisor, const struct scenario *scenario,
                           const struct logbook **logbook);

#endif
