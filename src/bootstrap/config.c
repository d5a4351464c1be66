#include "bootstrap/config.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sized.h"
#include "bootstrap/member.h"

enum { PORT_MAX = 65535 };

/* Below the ports that Linux gives to outgoing connections, and PyTorch's customary ones. */
static const struct port_range DERIVED_PORTS = {20000, 28999};

static const enum setting_id TERM_SETTINGS[TERMS] = {
    SETTING_TRANSPORT,   SETTING_ALGORITHM,   SETTING_LOCAL_GROUP_SIZE, SETTING_PIPELINE_DEPTH,
    SETTING_CHUNK_BYTES, SETTING_CONNECTIONS, SETTING_CHECKSUM};

const struct setting *bootstrap_term(int term) { return setting_get(TERM_SETTINGS[term]); }

uint64_t bootstrap_launch_id(const struct bootstrap_config *plan) {
    uint64_t facts[] = {plan->pass.tag, (uint64_t)plan->port, (uint64_t)plan->launch_size, plan->file_id};
    return secret_digest(facts, sizeof facts);
}

int bootstrap_derived_port(const struct bootstrap_config *plan, int use, int choice) {
    struct port_range range = plan->ports.first ? plan->ports : DERIVED_PORTS;
    uint64_t facts[] = {bootstrap_launch_id(plan), (uint64_t)use};
    uint64_t place = (secret_digest(facts, sizeof facts) >> 1) + (uint64_t)choice;
    return range.first + (int)(place % (uint64_t)(range.last - range.first + 1));
}

int bootstrap_master_port(const struct bootstrap_config *plan, int choice) {
    if (plan->port) return choice == 0 ? plan->port : 0;
    return choice < PORT_CHOICES ? bootstrap_derived_port(plan, USE_MEETING, choice) : 0;
}

gsync_status bootstrap_find_master(const struct bootstrap_config *plan, struct lookup *lookup,
                                   struct addresses *found) {
    if (!plan->one_host || address_is_literal(plan->master)) TRY(lookup_try(lookup, plan->master, 0, found));
    if (plan->one_host && !(address_is_literal(plan->master) && address_is_loopback(&found->at[0])))
        return address_parse("localhost", 0, found);
    if (plan->secrecy != SECRET_MISSING || address_is_loopback(&found->at[0])) return GSYNC_OK;
    return FAIL(
        GSYNC_ERR_DENIED,
        "ranks that meet at %s, off loopback, must prove a secret: set GRADSYNC_SECRET to the "
        "same long random text on every host, or GRADSYNC_SECRET_FILE to an owner-only file that holds it "
        "(GRADSYNC_SECRET=none admits anybody)",
        plan->master);
}

static gsync_status copy_text(const char *name, const char *given, char *text, size_t capacity) {
    if (strlen(given) >= capacity)
        return FAIL(GSYNC_ERR_ARGUMENT, "%s is longer than %zu characters", name, capacity - 1);
    memcpy(text, given, strlen(given) + 1);
    return GSYNC_OK;
}

/* The config's field if it is set, and else the variable `name`. */
static gsync_status read_text(const char *given, const char *name, char *text, size_t capacity) {
    char value[SETTING_TEXT_MAX];
    TRY(environment_text(name, value));
    return copy_text(name, given && *given ? given : value, text, capacity);
}

static gsync_status read_identity(const gsync_group_config *config, struct launcher_info *launch,
                                  struct bootstrap_config *plan) {
    gsync_status status = launcher_read(launch);
    if (config->world_size == 0) {
        plan->rank = launch->rank;
        plan->size = launch->size ? launch->size : 1;
        return status;
    }
    if (config->world_size < 0 || config->world_size > JOB_MEMBERS_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "config.world_size is %d: expected 1 to %d", config->world_size,
                    JOB_MEMBERS_MAX);
    if (config->rank < 0 || config->rank >= config->world_size)
        return FAIL(GSYNC_ERR_ARGUMENT, "config.rank is %d: expected 0 to %d", config->rank,
                    config->world_size - 1);
    plan->rank = config->rank;
    plan->size = config->world_size;

    /* The launcher speaks only for its own ranks, which these may be some of, or not be at all. */
    bool one_host = status == GSYNC_OK && launch->one_host && launch->size >= plan->size;
    if (status != GSYNC_OK || launch->rank != plan->rank || launch->size != plan->size)
        *launch = (struct launcher_info){.one_host = one_host, .many_hosts = launch->many_hosts};
    return GSYNC_OK;
}

static gsync_status read_ports(struct port_range *range) {
    char text[SETTING_TEXT_MAX], *end;
    TRY(setting_text(SETTING_LISTEN_PORTS, text));
    if (!*text) return GSYNC_OK;
    long first = strtol(text, &end, 10), last = first;
    end += strspn(end, " ");
    if (*end == '-') last = strtol(end + 1, &end, 10);
    if (*end || first < 1 || last < first || last > PORT_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "GRADSYNC_LISTEN_PORTS=\"%s\": expected a range such as 40000-40099",
                    text);
    *range = (struct port_range){(int)first, (int)last};
    return GSYNC_OK;
}

static gsync_status read_network(const gsync_group_config *config, struct bootstrap_config *plan) {
    int64_t port = config->master_port;
    if (port < 0 || port > PORT_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "config.master_port is %d: expected 1 to %d", config->master_port,
                    PORT_MAX);
    if (port == 0) TRY(environment_integer("MASTER_PORT", 0, PORT_MAX, &port));
    plan->port = (int)port;

    TRY(read_text(config->master_addr, "MASTER_ADDR", plan->master, sizeof plan->master));
    size_t length = strlen(plan->master);
    if (length > 2 && plan->master[0] == '[' && plan->master[length - 1] == ']') {
        memmove(plan->master, plan->master + 1, length - 2);
        plan->master[length - 2] = '\0';
    }
    const char *colon = strchr(plan->master, ':');
    if (strchr(plan->master, '/') || (colon && !strchr(colon + 1, ':')))
        return FAIL(GSYNC_ERR_ARGUMENT,
                    "MASTER_ADDR=\"%s\": expected a host alone; the port goes in MASTER_PORT", plan->master);

    TRY(read_text(config->interface_name, "GRADSYNC_INTERFACE", plan->interface, sizeof plan->interface));
    struct addresses addresses;
    if (*plan->interface) TRY(address_list_interfaces(plan->interface, &addresses));
    return read_ports(&plan->ports);
}

static gsync_status read_store(const gsync_store *store, struct bootstrap_config *plan) {
    TRY(sized_read("gsync_store", store, &plan->store, sizeof plan->store));
    if (!plan->store.set || !plan->store.get)
        return FAIL(GSYNC_ERR_ARGUMENT, "config.store needs both set and get");
    plan->way = WAY_STORE;
    return GSYNC_OK;
}

/* Adds each name in `path` to a digest. */
static uint64_t follow_names(uint64_t digest, const char *path) {
    for (size_t length; *(path += strspn(path, "/")); path += length) {
        length = strcspn(path, "/");
        if (length == 1 && *path == '.') continue;
        uint64_t facts[] = {digest, secret_digest(path, length)};
        digest = secret_digest(facts, sizeof facts);
    }
    return digest;
}

/* The file is there only while ranks meet, and rank 0 may have yet to make its folder. So the nearest folder
 * that exists is resolved, and the rest taken as it is written. */
static uint64_t identify_file(const char *path) {
    char folder[SETTING_TEXT_MAX + 1], resolved[PATH_MAX];
    for (size_t cut = strlen(path); cut-- > 0;) {
        if (cut > 0 && path[cut - 1] != '/') continue;
        snprintf(folder, sizeof folder, "%.*s.", (int)cut, path);
        if (realpath(folder, resolved)) return follow_names(follow_names(0, resolved), path + cut);
    }
    return follow_names(0, path);
}

/* What the program says comes before what the user exported, and that before what the launcher offers. */
static gsync_status choose_way(const gsync_group_config *config, const struct launcher_info *launch,
                               struct bootstrap_config *plan) {
    if (config->store) return read_store(config->store, plan);
    bool addressed = (config->master_addr && *config->master_addr) || config->master_port;
    if (config->store_file || !addressed)
        TRY(read_text(config->store_file, "GRADSYNC_STORE_FILE", plan->file, sizeof plan->file));
    bool has_secret = config->secret || setting_is_set(SETTING_SECRET) || setting_is_set(SETTING_SECRET_FILE);
    bool port_is_held = launch->store == STORE_TORCHRUN && !config->master_port;
    bool needs_help = !launch->one_host && !addressed && (!*plan->master || !has_secret);
    plan->launcher_store = launch->store;
    if (*plan->file) plan->way = WAY_FILE, plan->file_id = identify_file(plan->file);
    else if (port_is_held || (launch->store != STORE_NONE && needs_help)) plan->way = WAY_LAUNCHER_STORE;
    if (plan->way != WAY_ADDRESS) return GSYNC_OK;

    if (!*plan->master)
        snprintf(plan->master, sizeof plan->master, "%s",
                 launch->one_host ? "localhost" : launch->first_host);
    if (*plan->master && (plan->port || *launch->id)) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT,
                "%s is not set, so %d ranks cannot meet: set MASTER_ADDR and MASTER_PORT to rank 0's "
                "host and a free port there, or start them with gradsync run",
                *plan->master ? "MASTER_PORT" : "MASTER_ADDR", plan->size);
}

/* A launcher's id is left out where the user names the place, so that a rank started by hand, or by
 * another launch, can come there too. */
static gsync_status read_pass(const gsync_group_config *config, const struct launcher_info *launch,
                              struct bootstrap_config *plan) {
    char id[SETTING_TEXT_MAX + HOST_TEXT_MAX];
    TRY(read_text(config->job_id, "GRADSYNC_JOB_ID", id, SETTING_TEXT_MAX));
    if (plan->way == WAY_LAUNCHER_STORE || (plan->way == WAY_ADDRESS && !plan->port))
        snprintf(id + strlen(id), HOST_TEXT_MAX, "%s", launch->id);
    return secret_load(config->secret, id, &plan->pass, &plan->secrecy);
}

/* Rank 0's host may call itself localhost although the launcher knows of other hosts.
 * An address that somebody typed, with a secret to go with it, is meant; otherwise one host needs only
 * loopback, whatever it is called. */
static bool stays_on_host(const struct launcher_info *launch, const struct bootstrap_config *plan) {
    struct addresses found;
    bool literal = address_is_literal(plan->master);
    bool guarded = plan->way != WAY_ADDRESS || plan->secrecy != SECRET_MISSING;
    if (literal && address_parse(plan->master, 0, &found) == GSYNC_OK && address_is_loopback(&found.at[0]))
        return plan->way != WAY_FILE && !(launch->many_hosts && guarded);
    return launch->one_host && !(literal && plan->way == WAY_ADDRESS && guarded);
}

gsync_status bootstrap_read(const gsync_group_config *config, struct bootstrap_config *plan) {
    *plan = (struct bootstrap_config){
        .version = GSYNC_VERSION_MAJOR << 16 | GSYNC_VERSION_MINOR << 8 | GSYNC_VERSION_PATCH,
        .terms = {config->transport, config->algorithm, config->local_group_size, config->pipeline_depth,
                  (int64_t)config->chunk_bytes, config->connections, config->checksum},
        .timeout_ns = config->timeout_ms * NS_PER_MS,
        .silence_ns = config->silence_ms * NS_PER_MS};
    struct launcher_info launch;
    TRY(read_identity(config, &launch, plan));
    plan->launch_rank = plan->rank;
    plan->launch_size = plan->size;
    if (plan->size == 1) return GSYNC_OK;
    TRY(read_network(config, plan));
    TRY(choose_way(config, &launch, plan));
    TRY(read_pass(config, &launch, plan));
    plan->one_host = stays_on_host(&launch, plan);
    return GSYNC_OK;
}
