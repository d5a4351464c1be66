/* Forwards a rank's output a line at a time, so that the lines of different ranks do not mix. */
#ifndef CLI_RUN_OUTPUT_H
#define CLI_RUN_OUTPUT_H

#include <stddef.h>

struct rank_output {
    int from; /* -1 once closed */
    int to;   /* this process's standard output or error */
    char *held;
    size_t length, capacity;
};

/* Returns the descriptor for the rank to write to: a terminal if `to` is one, so that the rank buffers and
 * draws as it would alone, and else a pipe. Returns -1, with errno set, on failure. */
int output_open(int to, struct rank_output *output);

/* Forwards what has arrived, without waiting for more, and closes the output at the end of the input. */
void output_forward(struct rank_output *output);

/* Also forwards an unfinished last line. */
void output_close(struct rank_output *output);

/* Ends any unfinished line on standard error, so that a message of this process starts its own. */
void output_end_line(void);

#endif
