/* A client of the TCPStore that torchrun keeps at MASTER_PORT. It speaks the wire protocol directly, so that
 * a program needs no PyTorch. A request is one byte for its kind and then its arguments. A string is a 64-bit
 * length and then its bytes. */
#include <string.h>

#include "base/types.h"
#include "bootstrap/store/store.h"
#include "net/stream.h"
#include "os/fd.h"

enum { QUERY_VALIDATE = 0, QUERY_SET = 1, QUERY_GET = 3, QUERY_CHECK = 5 };
enum { KEY_IS_SET = 0 };

static const uint32_t VALIDATION = 0x3C85F7CE;
static const int64_t CONNECT_LIMIT_NS = 3 * NS_PER_S;

static gsync_status put(struct store *store, const void *data, size_t bytes) {
    return stream_write(store->fd, data, bytes, store->deadline);
}

static gsync_status put_string(struct store *store, const void *data, uint64_t bytes) {
    TRY(put(store, &bytes, sizeof bytes));
    return put(store, data, bytes);
}

static gsync_status send_query(struct store *store, uint8_t query, const char *key) {
    TRY(put(store, &query, sizeof query));
    if (query == QUERY_CHECK) TRY(put(store, &(uint64_t){1}, sizeof(uint64_t))); /* a list of one key */
    return put_string(store, key, strlen(key));
}

static gsync_status check_key(struct store *store, const char *key, bool *is_set) {
    uint8_t answer;
    TRY(send_query(store, QUERY_CHECK, key));
    TRY(stream_read(store->fd, &answer, sizeof answer, store->deadline));
    *is_set = answer == KEY_IS_SET;
    return GSYNC_OK;
}

/* A set has no reply, so we follow it with a check. Otherwise the connection might close before the store has
 * read it. */
static gsync_status set_key(void *context, const char *key, const void *value, size_t bytes) {
    bool is_set;
    TRY(send_query(context, QUERY_SET, key));
    TRY(put_string(context, value, bytes));
    return check_key(context, key, &is_set);
}

static gsync_status get_key(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    struct store *store = context;
    bool is_set;
    uint64_t length = 0;
    TRY(check_key(store, key, &is_set));
    if (is_set) TRY(send_query(store, QUERY_GET, key));
    if (is_set) TRY(stream_read(store->fd, &length, sizeof length, store->deadline));
    *bytes = length;
    return stream_read(store->fd, value, min_size(length, capacity), store->deadline);
}

static gsync_status try_address(struct store *store, const struct address *address) {
    struct deadline limit = deadline_in(CONNECT_LIMIT_NS);
    uint8_t request[1 + sizeof VALIDATION] = {QUERY_VALIDATE};
    memcpy(request + 1, &VALIDATION, sizeof VALIDATION);
    store->fd = socket_connect(address);
    gsync_status status = store->fd < 0 ? FAIL_ERRNO("cannot connect")
                                        : stream_write(store->fd, request, sizeof request, &limit);
    if (status != GSYNC_OK) fd_close(&store->fd);
    return status;
}

static gsync_status connect_with_retry(struct store *store, struct resolver *resolver) {
    const struct bootstrap_config *config = store->config;
    for (;;) {
        struct address_list found;
        gsync_status status = resolver_try(resolver, config->master, config->port, &found);
        if (status != GSYNC_OK && status != GSYNC_ERR_PEER) return status;
        for (int i = 0; i < found.count && store->fd < 0 && status != GSYNC_ERR_ABORTED; i++)
            status = try_address(store, &found.at[i]);
        if (status == GSYNC_OK || status == GSYNC_ERR_ABORTED) return status;
        struct saved_error cause;
        error_save(status, &cause);
        status = deadline_poll(store->deadline, NULL, 0, NS_PER_S);
        if (status != GSYNC_OK)
            return FAIL(status, "%s waiting for %s: %s", gsync_last_error(), store->name, cause.text);
    }
}

gsync_status store_open_torchrun(struct store *store) {
    store->keys = (gsync_store){sizeof store->keys, store, set_key, get_key};
    store->name = "torchrun's store at MASTER_ADDR and MASTER_PORT";
    struct resolver resolver = {0};
    gsync_status status = connect_with_retry(store, &resolver);
    resolver_close(&resolver);
    return status;
}
