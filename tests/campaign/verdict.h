#ifndef CAMPAIGN_VERDICT_H
#define CAMPAIGN_VERDICT_H

#include "campaign/run.h"

/* The promise that a run broke, or NULL. */
const char *verdict(const struct board *board, const struct observation *seen);

/* Prints all that is known of a run. */
void verdict_explain(const struct board *board, const char *broken);

#endif
