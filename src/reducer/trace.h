/* The timeline that GRADSYNC_TRACE_FILE asks for, in the JSON format that Perfetto and Chrome open. All ranks
 * and reducers of a job that name one file share it, and it is complete JSON after every write. */
#ifndef REDUCER_TRACE_H
#define REDUCER_TRACE_H

#include <gradsync/core.h>

#include "base/error.h"

struct trace;

enum track { TRACK_CALLER, TRACK_BUCKETS };

/* Sets *trace to NULL if none is asked for; the other calls then do nothing. They are not thread-safe. */
gsync_status trace_open(struct trace **trace);
void trace_close(struct trace *trace);

/* Names this rank's tracks. What another job than `job` left in the file goes, unless `continuing`. */
void trace_begin(struct trace *trace, uint64_t job, int process, const char *name, bool continuing);

/* Times are clock_ns. `arguments` is the inside of a JSON object. */
PRINTF_LIKE(6, 7)
void trace_span(struct trace *trace, enum track track, const char *name, int64_t start, int64_t end,
                const char *arguments, ...);

#endif
