#include "bootstrap/store/store.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "os/fd.h"

enum { KEY_TEXT_MAX = 64 };

bool store_parse_sign(const void *data, size_t bytes, struct unique_id *sign) {
    struct unique_id parsed;
    if (bytes != sizeof parsed) return false;
    memcpy(&parsed, data, sizeof parsed);
    if (parsed.addresses.count < 1 || parsed.addresses.count > ADDRESSES_MAX) return false;
    *sign = parsed;
    return true;
}

static const char *next_key(const struct store *store, char key[KEY_TEXT_MAX]) {
    snprintf(key, KEY_TEXT_MAX, "gradsync/%016" PRIx64 "/%d", store->plan->pass.tag, store->number);
    return key;
}

/* A program's callback cannot set our last error, so its status is all that there is to show. */
static gsync_status explain(const struct store *store, gsync_status status, const char *verb,
                            const char *key) {
    if (status == GSYNC_OK) return status;
    if (store->name)
        return FAIL(status, "%s could not %s \"%s\": %s", store->name, verb, key, gsync_last_error());
    return FAIL(status, "config.store could not %s \"%s\": %s", verb, key, gsync_status_name(status));
}

/* A key is set only once, so each meeting through the same store takes the next number. */
static gsync_status read_keys(struct store *store, struct unique_id *sign) {
    for (;; store->number++) {
        char key[KEY_TEXT_MAX], value[sizeof *sign];
        size_t bytes = 0;
        next_key(store, key);
        TRY(explain(store, store->keys.get(store->keys.context, key, value, sizeof value, &bytes), "get",
                    key));
        if (bytes == 0) return GSYNC_OK;
        if (!store_parse_sign(value, bytes, sign))
            return FAIL(GSYNC_ERR_CORRUPT, "the store's key \"%s\" is damaged, or from another version", key);
    }
}

static gsync_status post_key(struct store *store, const struct unique_id *sign) {
    struct unique_id earlier;
    char key[KEY_TEXT_MAX];
    TRY(read_keys(store, &earlier));
    next_key(store, key);
    return explain(store, store->keys.set(store->keys.context, key, sign, sizeof *sign), "set", key);
}

static void hang_up(struct store *store) {
    fd_close(&store->fd);
    if (store->leave) store->leave(store);
}

static const struct store_calls STORE_OF_KEYS = {post_key, read_keys, hang_up};

gsync_status store_open(const struct bootstrap_config *plan, struct deadline *deadline, struct store *store) {
    *store = (struct store){.plan = plan, .deadline = deadline, .keys = plan->store, .fd = -1};
    if (plan->way == WAY_ADDRESS || plan->way == WAY_INVITED) return GSYNC_OK;
    store->calls = plan->way == WAY_FILE ? &STORE_IN_FILE : &STORE_OF_KEYS;
    if (plan->way != WAY_LAUNCHER_STORE) return GSYNC_OK;
    if (plan->launcher_store == STORE_TORCHRUN) return store_open_torchrun(store);
    return plan->launcher_store == STORE_PMI ? store_open_pmi(store) : store_open_pmix(store);
}

void store_close(struct store *store) {
    if (store->calls) store->calls->close(store);
    store->calls = NULL;
}
