/* A group's track in the trace, which has a span for each collective. */
#include <gradsync/recovery.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "group/profile/trace.h"
#include "group/state.h"

static bool has_threads_as_ranks(const struct job *job) {
    for (int member = 0; member < job_size(job); member++)
        if (member != job_self(job) && job_member(job, member)->process == process_token()) return true;
    return false;
}

/* A process can be in several jobs, as with PyTorch's subgroups, and have another number in each. It appears
 * in the trace under its first. */
static int number_in_trace(const struct job *job) {
    static _Atomic uint64_t numbered_process; /* a forked child is numbered anew */
    static _Atomic int first_number;
    if (has_threads_as_ranks(job)) return job_self(job);
    if (atomic_load(&numbered_process) != process_token()) {
        atomic_store(&first_number, job_self(job));
        atomic_store(&numbered_process, process_token());
    }
    return atomic_load(&first_number);
}

/* A file that cannot be opened is no reason to fail a group. */
void timeline_start(gsync_group *group) {
    if (trace_open(&group->trace) != GSYNC_OK) log_line(LOG_INFO, "%s", gsync_last_error());
    if (!group->trace) return;
    const struct job *job = group->health->job;
    int number = number_in_trace(job);
    char process[32], track[64];
    snprintf(process, sizeof process, "rank %d", number);
    snprintf(track, sizeof track, "collectives as rank %d of %d", group->health->rank, group->health->size);
    trace_begin_group(group->trace, job_member(job, 0)->process, number, process, track,
                      gsync_group_rejoined(group));
    /* This turns off the fast path, which thus needs no test of its own for a trace. */
    group->comm.shm.small_below = 0;
}

void timeline_add(gsync_group *group, const struct call_signature *call, const struct timed_call *measured) {
    char text[CALL_TEXT_MAX];
    call_describe(call, text);
    trace_span(group->trace, TRACK_CALLER, call_name(call), measured->began, measured->ended,
               "\"number\":%" PRIu64 ",\"call\":\"%s\",\"sent_bytes\":%" PRIu64 ",\"wait_us\":%" PRId64 "%s",
               call->number, text, measured->sent_bytes, measured->waited_ns / NS_PER_US,
               measured->failed ? ",\"failed\":true" : "");
}
