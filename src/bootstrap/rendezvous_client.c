/* A guest looks for the venue. */
#include <errno.h>
#include <stdio.h>

#include "bootstrap/endpoint.h"
#include "net/acceptor.h"
#include "os/fd.h"

/* An address that drops packets holds up the next for this long, and is tried afresh after that long. */
static const int64_t HEAD_START_NS = 100 * NS_PER_MS, DIAL_LIMIT_NS = 5 * NS_PER_S;

struct search {
    const struct bootstrap_config *plan;
    struct deadline *deadline;
    struct store store;
    struct lookup lookup;
    struct lobby lobby;
    struct unique_id sign; /* the addresses to try, whichever way they were found */
    int fd;
    gsync_status refusal;
    int starved; /* the errno for which this process cannot dial, or 0 */
    int weight;  /* of the obstacle: a vaguer one does not replace it */
    char obstacle[512];
};

static void note_obstacle(struct search *search, const struct visit *visit) {
    const struct handshake *handshake = &visit->handshake;
    int weight = handshake->outcome == OUTCOME_BROKEN         ? 0
                 : handshake->outcome == OUTCOME_WRONG_SECRET ? 2
                                                              : 1;
    if (weight < search->weight) return;
    char where[ADDRESS_TEXT_MAX], why[CAUSE_TEXT_MAX];
    search->weight = weight;
    snprintf(search->obstacle, sizeof search->obstacle, "%s: %s", address_format(&visit->address, where),
             handshake_explain(handshake, why));
}

/* A refusal is final only at a port that the user named. A derived port or an old sign may be another's. */
static void finish_dial(void *context, struct visit *visit) {
    struct search *search = context;
    enum outcome outcome = visit->handshake.outcome;
    if (outcome == OUTCOME_ADMITTED && search->fd < 0) {
        search->fd = visit->handshake.fd;
        visit->handshake.fd = -1;
        return;
    }
    note_obstacle(search, visit);
    if (outcome == OUTCOME_BROKEN && socket_is_shortage(visit->handshake.cause))
        search->starved = visit->handshake.cause;
    bool named = search->plan->way == WAY_ADDRESS && search->plan->port;
    if (outcome == OUTCOME_WRONG_SECRET) search->refusal = GSYNC_ERR_DENIED;
    else if (named && (outcome == OUTCOME_OTHER_JOB || outcome == OUTCOME_FOREIGN))
        search->refusal = GSYNC_ERR_MISMATCH;
}

static gsync_status list_master_addresses(struct search *search) {
    struct addresses found, *list = &search->sign.addresses;
    gsync_status status = bootstrap_find_master(search->plan, &search->lookup, &found);
    if (status == GSYNC_ERR_PEER) {
        if (list->count == 0)
            snprintf(search->obstacle, sizeof search->obstacle, "%.400s", gsync_last_error());
        return GSYNC_OK;
    }
    TRY(status);
    list->count = 0;
    for (int choice = 0; bootstrap_master_port(search->plan, choice); choice++)
        for (int i = 0; i < found.count && list->count < ADDRESSES_MAX; i++)
            list->at[list->count++] =
                address_with_port(found.at[i], bootstrap_master_port(search->plan, choice));
    return GSYNC_OK;
}

static gsync_status refresh_addresses(struct search *search) {
    if (search->plan->way == WAY_ADDRESS) return list_master_addresses(search);
    if (search->store.calls) TRY(search->store.calls->read(&search->store, &search->sign));
    search->lobby.pass = secret_derive(&search->plan->pass, search->sign.token);
    return GSYNC_OK;
}

static bool is_settled(const struct search *search) { return search->fd >= 0 || search->refusal != GSYNC_OK; }

static gsync_status await_dials(struct search *search, int64_t ns, bool even_if_none) {
    int64_t end = clock_ns() + ns;
    while (!is_settled(search) && (even_if_none || search->lobby.dials) && clock_ns() < end)
        TRY(lobby_wait(&search->lobby, search->deadline, min_ns(ns, HEAD_START_NS)));
    return GSYNC_OK;
}

static gsync_status search_chair(struct search *search) {
    struct connect_request intent = {.purpose = PURPOSE_MEET, .from = search->plan->rank};
    while (!is_settled(search)) {
        TRY(refresh_addresses(search));
        for (int i = 0; i < search->sign.addresses.count && !is_settled(search); i++) {
            lobby_dial(&search->lobby, &search->sign.addresses.at[i], intent);
            errno = search->lobby.dials ? 0 : search->starved;
            if (errno) return FAIL_ERRNO("cannot connect to rank %d", search->plan->chair);
            search->starved = 0;
            TRY(await_dials(search, HEAD_START_NS, false));
        }
        TRY(await_dials(search, deadline_pause(search->deadline), true));
        lobby_hang_up(&search->lobby, NULL, DIAL_LIMIT_NS);
    }
    return GSYNC_OK;
}

static gsync_status explain_search(struct search *search, gsync_status status) {
    int chair = search->plan->chair;
    if (status == GSYNC_ERR_TIMEOUT) {
        lobby_hang_up(&search->lobby, NULL, 0);
        return FAIL_RANK(status, chair, "timed out after %g s waiting for rank %d: %s",
                         seconds_of(search->deadline->limit), chair, search->obstacle);
    }
    if (status != GSYNC_OK || search->fd >= 0) return status;
    return FAIL(search->refusal, "rank %d was turned away at %s; %s", search->plan->rank, search->obstacle,
                search->refusal == GSYNC_ERR_DENIED ? "GRADSYNC_SECRET must be the same on every rank"
                                                    : "check MASTER_PORT and GRADSYNC_JOB_ID");
}

gsync_status venue_reach(const struct bootstrap_config *plan, struct deadline *deadline, int *fd,
                         struct job_key *pass) {
    struct search search = {plan, deadline, .sign = plan->sign, .fd = -1,
                            .obstacle = "it has posted no address"};
    gsync_status status = lobby_open(&search.lobby, &plan->pass, NULL, finish_dial, &search);
    if (status == GSYNC_OK) status = store_open(plan, deadline, &search.store);
    if (status == GSYNC_OK) status = explain_search(&search, search_chair(&search));
    if (status != GSYNC_OK) fd_close(&search.fd);
    *fd = search.fd;
    *pass = search.lobby.pass;
    lookup_close(&search.lookup);
    store_close(&search.store);
    lobby_close(&search.lobby);
    return status;
}
