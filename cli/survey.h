/* What a bug report needs to know about this host and this process's environment. */
#ifndef CLI_SURVEY_H
#define CLI_SURVEY_H

#include <stdbool.h>

/* Prints it. Returns false if it found something that would stop a job. */
bool survey_print(void);

#endif
