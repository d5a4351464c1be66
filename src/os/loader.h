/* Libraries that are loaded at run time. A header lists the functions that we call as
 *     X(field, symbol, result, (parameters))
 * and its constants as X(name, value). A test compiles the lists against the vendor's own headers. */
#ifndef OS_LOADER_H
#define OS_LOADER_H

#include <gradsync/core.h>

#define DECLARE_CONSTANT(name, value) name = value,
#define DECLARE_FUNCTION(field, symbol, result, parameters) result(*field) parameters;
#define NAME_FUNCTION(field, symbol, result, parameters) #symbol,

enum { LOADER_TEXT_MAX = 256 };

struct library {
    const char *title;
    const char *const *files;   /* tried in turn; ends in NULL */
    const char *const *symbols; /* one for each pointer of `table`; ends in NULL */
    void *table;
    bool tried;
    char problem[LOADER_TEXT_MAX];
};

#define LIBRARY(name, FUNCTIONS, functions, ...)                                                 \
    {                                                                                            \
        .title = name, .files = (const char *const[]){__VA_ARGS__, NULL}, .table = &(functions), \
        .symbols = (const char *const[]){FUNCTIONS(NAME_FUNCTION) NULL},                         \
    }

/* Fills in the table, on the first call. Fails with GSYNC_ERR_UNSUPPORTED. Libraries are never unloaded,
 * since drivers keep threads of their own. */
gsync_status library_load(struct library *library);

#endif
