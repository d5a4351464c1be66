/* Passes a rank's output on a line at a time, so that the lines of different ranks do not mix. */
#ifndef CLI_RUN_OUTPUT_H
#define CLI_RUN_OUTPUT_H

#include <stddef.h>

struct relay {
    int from; /* -1 once closed */
    int to;   /* this process's standard output or error */
    char *held;
    size_t length, capacity;
};

/* Returns the descriptor for the rank to write to: a terminal if `to` is one, so that the rank buffers and
 * draws as it would alone, and else a pipe. Returns -1, with errno set, on failure. */
int relay_open(int to, struct relay *relay);

/* Passes on what has arrived, without waiting for more. Closes the relay at the end of the input. */
void relay_pump(struct relay *relay);

/* Passes on an unfinished last line too. */
void relay_close(struct relay *relay);

/* Ends any unfinished line on standard error, so that a message of this process starts its own. */
void relay_make_room(void);

#endif
