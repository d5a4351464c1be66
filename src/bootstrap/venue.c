#include "bootstrap/venue.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/fd.h"
#include "bootstrap/lobby.h"

/* An address that drops packets holds up the next for this long, and is tried afresh after that long. */
static const int64_t HEAD_START_NS = 100 * NS_PER_MS, DIAL_LIMIT_NS = 5 * NS_PER_S;

static int port_choices(const struct plan *plan) { return plan->port ? 1 : PORT_CHOICES; }

static int master_port(const struct plan *plan, int choice) {
    return plan->port ? plan->port : plan_derived_port(plan, USE_MEETING, choice);
}

static gsync_status resolve_master(const struct plan *plan, struct addresses *found) {
    bool literal = address_is_literal(plan->master);
    gsync_status status = address_resolve(literal ? plan->master : "localhost", 0, found);
    if (literal && status != GSYNC_OK)
        return FAIL(GSYNC_ERR_ARGUMENT, "MASTER_ADDR=\"%s\": not an address", plan->master);
    if (plan->one_host && !address_is_loopback(&found->at[0])) return address_resolve("localhost", 0, found);
    if (!literal && !plan->one_host) TRY(address_resolve(plan->master, 0, found));
    if (plan->secrecy != SECRET_MISSING || address_is_loopback(&found->at[0])) return GSYNC_OK;
    return FAIL(
        GSYNC_ERR_DENIED,
        "ranks that meet at %s, off loopback, must prove a secret: set GRADSYNC_SECRET to the "
        "same long random text on every host, or GRADSYNC_SECRET_FILE to an owner-only file that holds it "
        "(GRADSYNC_SECRET=none admits anybody)",
        plan->master);
}

/* A name says little of where to listen: on its own host it often stands for loopback. */
static gsync_status choose_listening_address(const struct plan *plan, struct deadline *deadline,
                                             struct address *address) {
    *address = address_any(0);
    if (!plan->one_host && !address_is_literal(plan->master) && plan->secrecy != SECRET_MISSING)
        return GSYNC_OK;
    struct addresses found;
    gsync_status status;
    while ((status = resolve_master(plan, &found)) == GSYNC_ERR_PEER) {
        struct saved_error unresolved;
        error_save(GSYNC_ERR_TIMEOUT, &unresolved);
        status = deadline_poll(deadline, NULL, 0, NS_PER_S);
        if (status == GSYNC_ERR_TIMEOUT) return FAIL(status, "%s: %s", gsync_last_error(), unresolved.text);
        TRY(status);
    }
    TRY(status);
    if (plan->one_host || plan->secrecy == SECRET_MISSING || !address_is_loopback(&found.at[0]))
        *address = found.at[0];
    return GSYNC_OK;
}

static gsync_status open_at_master(const struct plan *plan, struct deadline *deadline, struct venue *venue) {
    struct address address;
    TRY(choose_listening_address(plan, deadline, &address));
    for (int choice = 0; choice < port_choices(plan) && venue->listener < 0; choice++) {
        address = address_with_port(address, master_port(plan, choice));
        venue->listener = socket_listen(&address);
        if (venue->listener >= 0 || errno != EADDRNOTAVAIL || address_is_loopback(&address)) continue;
        address = address_any(address.port); /* the address is a router's, which forwards the port */
        venue->listener = socket_listen(&address);
    }
    if (venue->listener >= 0) return GSYNC_OK;
    char text[ADDRESS_TEXT_MAX];
    venue->taken = errno == EADDRINUSE;
    if (!venue->taken) return FAIL_ERRNO("rank 0 cannot listen on %s", address_format(&address, text));
    return FAIL(GSYNC_ERR_SYSTEM,
                "rank 0 cannot listen on %s, which is already in use: choose another MASTER_PORT",
                address_format(&address, text));
}

gsync_status venue_open_signed(const struct plan *plan, struct venue *venue, struct sign *sign) {
    *sign = (struct sign){.addresses.count = 1};
    sign->addresses.at[0] = plan->one_host ? address_loopback(FAMILY_IPV4, 0) : address_any(0);
    secret_random(sign->token, sizeof sign->token);
    venue->pass = secret_derive(&plan->pass, sign->token);
    return socket_listen_in(plan->ports, &sign->addresses.at[0], &venue->listener);
}

/* Nobody says which of this host's addresses the others can reach, so they are given all to try. */
static gsync_status list_own_addresses(const struct plan *plan, struct addresses *own) {
    int port = own->at[0].port;
    TRY(address_list_interfaces(plan->interface, own));
    if (own->count == 0) own->at[own->count++] = address_loopback(FAMILY_IPV4, 0);
    struct addresses master = {0};
    if (address_is_literal(plan->master) && address_resolve(plan->master, 0, &master) != GSYNC_OK)
        master.count = 0;
    for (int i = 0; i < own->count; i++) {
        own->at[i] = address_with_port(own->at[i], port);
        if (!master.count || !address_same_ip(&own->at[i], &master.at[0])) continue;
        struct address preferred = own->at[i];
        own->at[i] = own->at[0];
        own->at[0] = preferred;
    }
    return GSYNC_OK;
}

gsync_status venue_open(const struct plan *plan, struct deadline *deadline, struct venue *venue) {
    *venue = (struct venue){.listener = -1, .pass = plan->pass};
    if (plan->way == WAY_ADDRESS) return open_at_master(plan, deadline, venue);
    struct sign sign;
    TRY(store_open(plan, deadline, &venue->store));
    TRY(venue_open_signed(plan, venue, &sign));
    if (!plan->one_host) TRY(list_own_addresses(plan, &sign.addresses));
    return venue->store.calls->post(&venue->store, &sign);
}

void venue_close(struct venue *venue) {
    fd_close(&venue->listener);
    store_close(&venue->store);
}

struct search {
    const struct plan *plan;
    struct deadline *deadline;
    struct store store;
    struct lobby lobby;
    struct sign sign; /* the addresses to try, whichever way they were found */
    int fd;
    gsync_status refusal;
    int weight; /* of the obstacle: a vaguer one does not replace it */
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
    bool named = search->plan->way == WAY_ADDRESS && search->plan->port;
    if (outcome == OUTCOME_WRONG_SECRET) search->refusal = GSYNC_ERR_DENIED;
    else if (named && (outcome == OUTCOME_OTHER_JOB || outcome == OUTCOME_FOREIGN))
        search->refusal = GSYNC_ERR_MISMATCH;
}

static gsync_status list_master_addresses(struct search *search) {
    struct addresses found, *list = &search->sign.addresses;
    gsync_status status = resolve_master(search->plan, &found);
    if (status == GSYNC_ERR_PEER) {
        snprintf(search->obstacle, sizeof search->obstacle, "%.400s", gsync_last_error());
        return GSYNC_OK;
    }
    TRY(status);
    list->count = 0;
    for (int choice = 0; choice < port_choices(search->plan); choice++)
        for (int i = 0; i < found.count && list->count < ADDRESSES_MAX; i++)
            list->at[list->count++] = address_with_port(found.at[i], master_port(search->plan, choice));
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
    struct intent intent = {.purpose = PURPOSE_MEET, .from = search->plan->rank};
    while (!is_settled(search)) {
        TRY(refresh_addresses(search));
        for (int i = 0; i < search->sign.addresses.count && !is_settled(search); i++) {
            lobby_dial(&search->lobby, &search->sign.addresses.at[i], intent);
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

gsync_status venue_reach(const struct plan *plan, struct deadline *deadline, int *fd, struct pass *pass) {
    struct search search = {plan, deadline, .sign = plan->sign, .fd = -1,
                            .obstacle = "it has posted no address"};
    gsync_status status = lobby_open(&search.lobby, &plan->pass, NULL, finish_dial, &search);
    if (status == GSYNC_OK) status = store_open(plan, deadline, &search.store);
    if (status == GSYNC_OK) status = search_chair(&search);
    status = explain_search(&search, status);
    if (status != GSYNC_OK) fd_close(&search.fd);
    *fd = search.fd;
    *pass = search.lobby.pass;
    store_close(&search.store);
    lobby_close(&search.lobby);
    return status;
}
