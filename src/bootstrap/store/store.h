/* A store is where the root of a rendezvous publishes its unique id and the peers read it. It is the
 * program's own gsync_store, a file, or the launcher's key-value store. */
#ifndef BOOTSTRAP_STORE_STORE_H
#define BOOTSTRAP_STORE_STORE_H

#include "bootstrap/config.h"

struct store;

struct store_calls {
    gsync_status (*publish)(struct store *store, const struct unique_id *unique_id);
    /* Reads the newest id, which may be that of an earlier rendezvous. If there is none, it leaves
     * `unique_id` unchanged. */
    gsync_status (*read)(struct store *store, struct unique_id *unique_id);
    void (*close)(struct store *store);
};

struct store {
    const struct store_calls *calls;
    const struct bootstrap_config *config;
    struct deadline *deadline;
    const char *name; /* for messages; NULL for the program's store */
    gsync_store keys; /* the key-value calls; a file has none */
    int number;       /* of the first key that has not been seen to be set */
    int fd;
    void (*finalize)(struct store *store); /* NULL if closing `fd` is enough */
    bool published;
};

extern const struct store_calls STORE_IN_FILE;

/* Each of these connects to a launcher's store, and sets `name` and `keys`. */
gsync_status store_open_torchrun(struct store *store);
gsync_status store_open_pmi(struct store *store);
gsync_status store_open_pmix(struct store *store);

/* How many ranks a launch has in all, and on this host. 0 means unknown. */
struct launch_size {
    int64_t all, local;
};

/* These ask a launcher that does not put the size in the environment: at PMI_PORT, or through PMIx. */
gsync_status pmi_ask_size(struct launch_size *size);
gsync_status pmix_ask_size(struct launch_size *size);

/* A store that failed to open, or is all zeroes, can still be closed. */
gsync_status store_open(const struct bootstrap_config *config, struct deadline *deadline,
                        struct store *store);
void store_close(struct store *store);

/* Copies `data` to `unique_id` if it is a valid one, and returns whether it was. */
bool store_parse_id(const void *data, size_t bytes, struct unique_id *unique_id);

#endif
