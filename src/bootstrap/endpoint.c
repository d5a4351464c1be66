#include "bootstrap/endpoint.h"

#include <errno.h>

#include "os/fd.h"

static gsync_status await_master(const struct bootstrap_config *plan, struct deadline *deadline,
                                 struct lookup *lookup, struct addresses *found) {
    gsync_status status;
    while ((status = bootstrap_find_master(plan, lookup, found)) == GSYNC_ERR_PEER) {
        struct saved_error unresolved;
        error_save(status, &unresolved);
        status = deadline_poll(deadline, NULL, 0, NS_PER_S);
        if (status == GSYNC_ERR_TIMEOUT) return FAIL(status, "%s: %s", gsync_last_error(), unresolved.text);
        TRY(status);
    }
    return status;
}

/* A name says little of where to listen: on its own host it often stands for loopback. */
static gsync_status choose_listening_address(const struct bootstrap_config *plan, struct deadline *deadline,
                                             struct address *address) {
    *address = address_any(0);
    if (!plan->one_host && !address_is_literal(plan->master) && plan->secrecy != SECRET_MISSING)
        return GSYNC_OK;
    struct addresses found;
    struct lookup lookup = {0};
    gsync_status status = await_master(plan, deadline, &lookup, &found);
    lookup_close(&lookup);
    TRY(status);
    if (plan->one_host || plan->secrecy == SECRET_MISSING || !address_is_loopback(&found.at[0]))
        *address = found.at[0];
    return GSYNC_OK;
}

static gsync_status open_at_master(const struct bootstrap_config *plan, struct deadline *deadline,
                                   struct venue *venue) {
    struct address address;
    TRY(choose_listening_address(plan, deadline, &address));
    for (int choice = 0; bootstrap_master_port(plan, choice) && venue->listener < 0; choice++) {
        address = address_with_port(address, bootstrap_master_port(plan, choice));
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

gsync_status venue_open_signed(const struct bootstrap_config *plan, struct venue *venue,
                               struct unique_id *sign) {
    *sign = (struct unique_id){.addresses.count = 1};
    sign->addresses.at[0] = plan->one_host ? address_loopback(FAMILY_IPV4, 0) : address_any(0);
    secret_random(sign->token, sizeof sign->token);
    venue->pass = secret_derive(&plan->pass, sign->token);
    return socket_listen_in(plan->ports, &sign->addresses.at[0], &venue->listener);
}

/* Nobody says which of this host's addresses the others can reach, so they are given all to try. */
static gsync_status list_own_addresses(const struct bootstrap_config *plan, struct addresses *own) {
    int port = own->at[0].port;
    TRY(address_list_interfaces(plan->interface, own));
    if (own->count == 0) own->at[own->count++] = address_loopback(FAMILY_IPV4, 0);
    struct addresses master = {0};
    if (address_is_literal(plan->master) && address_parse(plan->master, 0, &master) != GSYNC_OK)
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

gsync_status venue_open(const struct bootstrap_config *plan, struct deadline *deadline, struct venue *venue) {
    *venue = (struct venue){.listener = -1, .pass = plan->pass};
    if (plan->way == WAY_ADDRESS) return open_at_master(plan, deadline, venue);
    struct unique_id sign;
    TRY(store_open(plan, deadline, &venue->store));
    TRY(venue_open_signed(plan, venue, &sign));
    if (!plan->one_host) TRY(list_own_addresses(plan, &sign.addresses));
    return venue->store.calls->post(&venue->store, &sign);
}

void venue_close(struct venue *venue) {
    fd_close(&venue->listener);
    store_close(&venue->store);
}
