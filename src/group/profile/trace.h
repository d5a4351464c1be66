/* The timeline that GRADSYNC_TRACE_FILE asks for, in the JSON format that Perfetto and Chrome open. All
 * ranks, groups and reducers of a job that name one file share it, and it is complete JSON after every write.
 */
#ifndef GROUP_PROFILE_TRACE_H
#define GROUP_PROFILE_TRACE_H

#include <gradsync/core.h>

#include "base/error.h"

struct trace;

enum trace_track { TRACK_CALLER, TRACK_BUCKETS };

/* Sets *trace to NULL if no trace is asked for, and the other calls then do nothing. None of them is
 * thread-safe. */
gsync_status trace_open(struct trace **trace);
void trace_close(struct trace *trace);

/* Names a reducer's tracks. It empties a file that a job other than `job` wrote, unless `continuing`. */
void trace_begin(struct trace *trace, uint64_t job, int process, const char *name, bool continuing);

/* The same for a group, which has TRACK_CALLER alone, under the name `track`. */
void trace_begin_group(struct trace *trace, uint64_t job, int process, const char *name, const char *track,
                       bool continuing);

/* Times come from clock_ns. `arguments` formats the members of a JSON object, without the braces. */
PRINTF_LIKE(6, 7)
void trace_span(struct trace *trace, enum trace_track track, const char *name, int64_t start, int64_t end,
                const char *arguments, ...);

#endif
