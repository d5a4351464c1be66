/* A long link: a process that holds back every Ethernet frame to and from one host. The kernel's own netem is
 * missing from many virtual machines. */
#ifndef CAMPAIGN_RECOVERY_DELAY_LINE_H
#define CAMPAIGN_RECOVERY_DELAY_LINE_H

#include <sys/types.h>

#include "support/hosts.h"

/* Puts the host behind a delay line for good, and returns the line's process once frames pass. Each direction
 * takes *delay_ns, which must be in shared memory and may change. `count` is the number of hosts. */
pid_t delay_line_start(const struct hosts *hosts, int count, int host, const _Atomic int64_t *delay_ns);

#endif
