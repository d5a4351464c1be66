#include "bootstrap/store/store.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "os/fd.h"

enum { KEY_TEXT_MAX = 64 };

bool store_parse_id(const void *data, size_t bytes, struct unique_id *unique_id) {
    struct unique_id parsed;
    if (bytes != sizeof parsed) return false;
    memcpy(&parsed, data, sizeof parsed);
    if (parsed.addresses.count < 1 || parsed.addresses.count > ADDRESSES_MAX) return false;
    *unique_id = parsed;
    return true;
}

static void next_key(const struct store *store, char key[KEY_TEXT_MAX]) {
    snprintf(key, KEY_TEXT_MAX, "gradsync/%016" PRIx64 "/%d", store->config->key.tag, store->number);
}

/* A program's callback cannot set our last error, so its status is all that we can show. */
static gsync_status explain(const struct store *store, gsync_status status, const char *verb,
                            const char *key) {
    if (status == GSYNC_OK) return status;
    if (store->name)
        return FAIL(status, "%s could not %s \"%s\": %s", store->name, verb, key, gsync_last_error());
    return FAIL(status, "config.store could not %s \"%s\": %s", verb, key, gsync_status_name(status));
}

/* Some stores let a key be set only once, so each rendezvous through the same store takes the next number. */
static gsync_status read_keys(struct store *store, struct unique_id *unique_id) {
    for (;; store->number++) {
        char key[KEY_TEXT_MAX], value[sizeof *unique_id];
        size_t bytes = 0;
        next_key(store, key);
        TRY(explain(store, store->keys.get(store->keys.context, key, value, sizeof value, &bytes), "get",
                    key));
        if (bytes == 0) return GSYNC_OK;
        if (!store_parse_id(value, bytes, unique_id))
            return FAIL(GSYNC_ERR_CORRUPT, "the store's key \"%s\" is damaged, or from another version", key);
    }
}

static gsync_status publish_key(struct store *store, const struct unique_id *unique_id) {
    struct unique_id earlier;
    char key[KEY_TEXT_MAX];
    TRY(read_keys(store, &earlier));
    next_key(store, key);
    return explain(store, store->keys.set(store->keys.context, key, unique_id, sizeof *unique_id), "set",
                   key);
}

static void close_keys(struct store *store) {
    fd_close(&store->fd);
    if (store->finalize) store->finalize(store);
}

static const struct store_calls STORE_OF_KEYS = {publish_key, read_keys, close_keys};

gsync_status store_open(const struct bootstrap_config *config, struct deadline *deadline,
                        struct store *store) {
    *store = (struct store){.config = config, .deadline = deadline, .keys = config->store, .fd = -1};
    if (config->method == VIA_ADDRESS || config->method == VIA_INVITATION) return GSYNC_OK;
    store->calls = config->method == VIA_FILE ? &STORE_IN_FILE : &STORE_OF_KEYS;
    if (config->method != VIA_LAUNCHER_STORE) return GSYNC_OK;
    if (config->launcher_store == STORE_TORCHRUN) return store_open_torchrun(store);
    return config->launcher_store == STORE_PMI ? store_open_pmi(store) : store_open_pmix(store);
}

void store_close(struct store *store) {
    if (store->calls) store->calls->close(store);
    store->calls = NULL;
}
