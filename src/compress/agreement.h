/* Compressed messages are padded bytes, so the group's own checks cannot tell two syncs apart. */
#ifndef COMPRESS_AGREEMENT_H
#define COMPRESS_AGREEMENT_H

#include "compress/protocol.h"

/* Collective. Fails the group, showing both sides, unless all ranks are making the same sync. */
gsync_status agree_on_sync(const struct sync *sync);

#endif
