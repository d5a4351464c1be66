#include "net/resolver.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/thread.h"
#include "os/event_count.h"

struct query {
    pthread_t thread;
    atomic_bool released; /* by the thread or by the asker; the second of them frees the query */
    struct event_count event_count;
    atomic_bool answered;
    int failure;
    struct addresses found;
    char host[HOST_TEXT_MAX];
};

static void release(struct query *query) {
    if (atomic_exchange(&query->released, true)) free(query);
}

static void *answer(void *argument) {
    struct query *query = argument;
    query->failure = address_ask(query->host, 0, &query->found);
    atomic_store(&query->answered, true);
    event_count_notify(&query->event_count);
    release(query);
    return NULL;
}

static gsync_status ask(struct lookup *lookup, const char *host) {
    struct query *query = calloc(1, sizeof *query);
    if (!query) return FAIL_MEMORY("looking up a name");
    snprintf(query->host, sizeof query->host, "%s", host);
    gsync_status status = thread_start("gsync-lookup", answer, query, &query->thread);
    if (status == GSYNC_OK) lookup->query = query;
    else free(query);
    return status;
}

static bool await_answer(struct query *query) {
    uint32_t ticket = event_count_prepare(&query->event_count);
    if (!atomic_load(&query->answered)) event_count_wait(&query->event_count, ticket, CHECK_INTERVAL_NS / 2);
    event_count_cancel(&query->event_count);
    return atomic_load(&query->answered);
}

gsync_status lookup_try(struct lookup *lookup, const char *host, int port, struct addresses *found) {
    if (address_is_literal(host)) return address_parse(host, port, found);
    found->count = 0;
    if (!lookup->query) TRY(ask(lookup, host));
    if (await_answer(lookup->query)) {
        *found = lookup->query->found;
        lookup->failure = lookup->query->failure;
        lookup_close(lookup);
    }
    for (int i = 0; i < found->count; i++) found->at[i] = address_with_port(found->at[i], port);
    if (found->count) return GSYNC_OK;
    return FAIL(GSYNC_ERR_PEER, "the name \"%s\" does not resolve: %s", host,
                lookup->failure ? gai_strerror(lookup->failure) : "the name server has not answered");
}

void lookup_close(struct lookup *lookup) {
    struct query *query = lookup->query;
    if (!query) return;
    if (atomic_load(&query->answered)) pthread_join(query->thread, NULL);
    else pthread_detach(query->thread);
    release(query);
    lookup->query = NULL;
}
