/* What the two programs that time the reducer share. A call that fails ends the program. */
#ifndef REDUCER_OURS_H
#define REDUCER_OURS_H

#include <gradsync.h>

#include "resnet50.h"

extern gsync_group *group;
extern struct gradients gradients;
extern gsync_tensor tensors[TENSORS];

void check(gsync_status status);

/* Sets up all three. */
void start(void);

/* With the tensors registered. */
gsync_reducer *create_reducer(gsync_strategy strategy);

#endif
