/* gsync_group_from_mpi. The rendezvous runs through a store of one key, which rank 0 broadcasts over the
 * user's communicator. */
#include <gradsync/mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/types.h"
#include "group/group.h"
#include "transport/mpi/port.h"

enum { KEY_MAX = 128, VALUE_MAX = 4096 };

/* Rank 0 broadcasts this. It holds the key that rank 0 set, or the error that kept it from doing so. */
struct mpi_store_entry {
    struct saved_error error;
    char key[KEY_MAX], value[VALUE_MAX];
    size_t bytes;
};

struct mpi_rendezvous {
    mpi_handle comm;
    int rank, size;
    struct mpi_wait wait;
    struct mpi_store_entry entry;
    bool shared;
};

static gsync_status broadcast(struct mpi_rendezvous *rendezvous) {
    struct mpi_store_entry *copy = malloc(sizeof *copy); /* MPI keeps this if the wait fails */
    if (!copy) return FAIL_MEMORY("a group");
    *copy = rendezvous->entry;
    mpi_handle request = 0;
    gsync_status status =
        MPI_CALL(Ibcast, copy, sizeof *copy, mpi_api()->byte, 0, rendezvous->comm, &request);
    if (status == GSYNC_OK) status = mpi_await(&request, &rendezvous->wait);
    if (status != GSYNC_OK) {
        mpi_abandon(copy);
        return status;
    }
    rendezvous->entry = *copy;
    free(copy);
    return GSYNC_OK;
}

static gsync_status share_entry(struct mpi_rendezvous *rendezvous) {
    rendezvous->shared = true;
    TRY(mpi_lock());
    return mpi_unlock(broadcast(rendezvous));
}

static gsync_status set_key(void *context, const char *key, const void *value, size_t bytes) {
    struct mpi_rendezvous *rendezvous = context;
    if (rendezvous->shared || bytes > VALUE_MAX) return GSYNC_ERR_UNSUPPORTED;
    snprintf(rendezvous->entry.key, KEY_MAX, "%s", key);
    memcpy(rendezvous->entry.value, value, rendezvous->entry.bytes = bytes);
    return share_entry(rendezvous);
}

static gsync_status get_key(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    const struct mpi_store_entry *entry = &((struct mpi_rendezvous *)context)->entry;
    *bytes = strcmp(key, entry->key) == 0 ? entry->bytes : 0;
    memcpy(value, entry->value, min_size(*bytes, capacity));
    return GSYNC_OK;
}

static gsync_status read_communicator(struct mpi_rendezvous *rendezvous) {
    int inter = 0;
    TRY(MPI_CALL(Comm_test_inter, rendezvous->comm, &inter));
    if (inter) return FAIL(GSYNC_ERR_ARGUMENT, "comm is an intercommunicator: use MPI_Intercomm_merge first");
    TRY(MPI_CALL(Comm_rank, rendezvous->comm, &rendezvous->rank));
    return MPI_CALL(Comm_size, rendezvous->comm, &rendezvous->size);
}

static gsync_status create_group(struct mpi_rendezvous *rendezvous, gsync_group_config config,
                                 gsync_group **group) {
    gsync_store store = {sizeof store, rendezvous, set_key, get_key};
    config.size = sizeof config;
    config.rank = rendezvous->rank;
    config.world_size = rendezvous->size;
    config.store = &store;
    if (rendezvous->size == 1) return gsync_group_create(&config, group);

    /* The port is opened whatever the transport, because a duplicate of the group may choose MPI when the
     * user's communicator is gone. */
    TRY(mpi_port_open(rendezvous->comm, &rendezvous->wait));
    if (rendezvous->rank != 0) {
        TRY(share_entry(rendezvous));
        if (rendezvous->entry.error.status != GSYNC_OK)
            return FAIL_RANK(rendezvous->entry.error.status, 0, "rank 0: %.4000s",
                             rendezvous->entry.error.text);
    }
    gsync_status status = gsync_group_create(&config, group);
    if (rendezvous->shared) return status;
    error_save(status, &rendezvous->entry.error);
    share_entry(rendezvous);
    return error_restore(&rendezvous->entry.error);
}

gsync_status gsync_group_from_mpi(int comm, const gsync_group_config *config, gsync_group **group) {
    if (!group) return FAIL(GSYNC_ERR_ARGUMENT, "gsync_group_from_mpi: group is NULL");
    gsync_group_config resolved;
    TRY(group_resolve_config(config, &resolved));
    struct mpi_rendezvous rendezvous = {
        .wait = {deadline_in(resolved.timeout_ms * NS_PER_MS),
                 .what = "gsync_group_from_mpi: waiting for the communicator's other ranks"}};
    TRY(mpi_communicator(comm, &rendezvous.comm));
    TRY(mpi_lock());
    TRY(mpi_unlock(read_communicator(&rendezvous)));
    return create_group(&rendezvous, resolved, group);
}
