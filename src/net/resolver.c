#include "net/resolver.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/thread.h"
#include "os/event_count.h"

struct resolver_query {
    pthread_t thread;
    atomic_bool released; /* by the thread or by the caller; the second of them frees the query */
    struct event_count event_count;
    atomic_bool answered;
    int failure;
    struct address_list found;
    char host[HOST_TEXT_MAX];
};

static void release(struct resolver_query *query) {
    if (atomic_exchange(&query->released, true)) free(query);
}

static void *run_query(void *argument) {
    struct resolver_query *query = argument;
    query->failure = address_resolve(query->host, 0, &query->found);
    atomic_store(&query->answered, true);
    event_count_notify(&query->event_count);
    release(query);
    return NULL;
}

static gsync_status start_query(struct resolver *resolver, const char *host) {
    struct resolver_query *query = calloc(1, sizeof *query);
    if (!query) return FAIL_MEMORY("looking up a name");
    snprintf(query->host, sizeof query->host, "%s", host);
    gsync_status status = thread_start("gsync-resolver", run_query, query, &query->thread);
    if (status == GSYNC_OK) resolver->query = query;
    else free(query);
    return status;
}

static bool await_answer(struct resolver_query *query) {
    uint32_t ticket = event_count_prepare(&query->event_count);
    if (!atomic_load(&query->answered)) event_count_wait(&query->event_count, ticket, CHECK_INTERVAL_NS / 2);
    event_count_cancel(&query->event_count);
    return atomic_load(&query->answered);
}

gsync_status resolver_try(struct resolver *resolver, const char *host, int port, struct address_list *found) {
    if (address_is_literal(host)) return address_parse(host, port, found);
    found->count = 0;
    if (!resolver->query) TRY(start_query(resolver, host));
    if (await_answer(resolver->query)) {
        *found = resolver->query->found;
        resolver->failure = resolver->query->failure;
        resolver_close(resolver);
    }
    for (int i = 0; i < found->count; i++) found->at[i] = address_with_port(found->at[i], port);
    if (found->count) return GSYNC_OK;
    return FAIL(GSYNC_ERR_PEER, "the name \"%s\" does not resolve: %s", host,
                resolver->failure ? gai_strerror(resolver->failure) : "the name server has not answered");
}

void resolver_close(struct resolver *resolver) {
    struct resolver_query *query = resolver->query;
    if (!query) return;
    if (atomic_load(&query->answered)) pthread_join(query->thread, NULL);
    else pthread_detach(query->thread);
    release(query);
    resolver->query = NULL;
}
