/* Which schedule runs a task. The choice rests only on values that all ranks share. */
#ifndef COLLECTIVE_SCHEDULE_SELECT_H
#define COLLECTIVE_SCHEDULE_SELECT_H

#include "collective/schedule/schedule.h"

/* The form of `algorithm` for this kind of task; NULL if it has none, or is not a schedule. */
const struct schedule *schedule_named(gsync_algorithm algorithm, enum call_kind kind);

/* The cheapest schedule that keeps the sum tree. */
const struct schedule *schedule_cheapest(const struct schedule_args *params);

#endif
