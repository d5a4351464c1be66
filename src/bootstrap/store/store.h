/* Where the chair of a meeting posts its sign and the guests read it: the program's store, a file, or the
 * launcher's own store. */
#ifndef BOOTSTRAP_STORE_STORE_H
#define BOOTSTRAP_STORE_STORE_H

#include "bootstrap/config.h"

struct store;

struct store_calls {
    gsync_status (*publish)(struct store *store, const struct unique_id *unique_id);
    /* Reads the newest sign, which may be that of an earlier meeting. With none, `sign` is left alone. */
    gsync_status (*read)(struct store *store, struct unique_id *unique_id);
    void (*close)(struct store *store);
};

struct store {
    const struct store_calls *calls;
    const struct bootstrap_config *config;
    struct deadline *deadline;
    const char *name; /* for errors */
    gsync_store keys; /* behind all but the file */
    int number;       /* of the first key not seen to be set */
    int fd;
    void (*finalize)(struct store *store); /* if there is more to closing than the descriptor */
    bool published;
};

extern const struct store_calls STORE_IN_FILE;

/* Each sets the store's name and keys. */
gsync_status store_open_torchrun(struct store *store);
gsync_status store_open_pmi(struct store *store);
gsync_status store_open_pmix(struct store *store);

/* A store that failed to open, or is all zeroes, can still be closed. */
gsync_status store_open(const struct bootstrap_config *config, struct deadline *deadline,
                        struct store *store);
void store_close(struct store *store);

/* Copies `bytes` of `data` to `sign` if they are one. */
bool store_parse_id(const void *data, size_t bytes, struct unique_id *unique_id);

#endif
