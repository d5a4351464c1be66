/* A group from a communicator: its ranks meet through a store of one key, which rank 0 broadcasts. */
#include <gradsync/mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/deadline.h"
#include "base/types.h"
#include "group/group.h"
#include "transport/mpi/port.h"

enum { KEY_MAX = 128, VALUE_MAX = 4096 };

/* What rank 0 broadcasts: the key that it set, or why it did not get that far. */
struct poster {
    struct saved_error error;
    char key[KEY_MAX], value[VALUE_MAX];
    size_t bytes;
};

struct meeting {
    mpi_handle comm;
    int rank, size;
    struct deadline deadline;
    struct poster poster;
    bool shared;
};

static gsync_status go_on(void *context) {
    struct meeting *meeting = context;
    gsync_status status = deadline_poll(&meeting->deadline, NULL, 0, 0);
    if (status == GSYNC_OK) return GSYNC_OK;
    return FAIL(status, "gsync_group_from_mpi: waiting for the communicator's other ranks: %s",
                gsync_last_error());
}

static gsync_status broadcast(struct meeting *meeting) {
    struct poster *copy = malloc(sizeof *copy); /* which MPI keeps, should the wait fail */
    if (!copy) return FAIL_MEMORY("a group");
    *copy = meeting->poster;
    mpi_handle request = 0;
    gsync_status status = MPI_CALL(Ibcast, copy, sizeof *copy, mpi_api()->byte, 0, meeting->comm, &request);
    if (status == GSYNC_OK) status = mpi_await(&request, (struct mpi_patience){go_on, meeting});
    if (status != GSYNC_OK) {
        mpi_abandon(copy);
        return status;
    }
    meeting->poster = *copy;
    free(copy);
    return GSYNC_OK;
}

static gsync_status share_poster(struct meeting *meeting) {
    meeting->shared = true;
    TRY(mpi_lock());
    gsync_status status = broadcast(meeting);
    mpi_unlock();
    return status;
}

static gsync_status set_key(void *context, const char *key, const void *value, size_t bytes) {
    struct meeting *meeting = context;
    if (meeting->shared || bytes > VALUE_MAX) return GSYNC_ERR_UNSUPPORTED;
    snprintf(meeting->poster.key, KEY_MAX, "%s", key);
    memcpy(meeting->poster.value, value, meeting->poster.bytes = bytes);
    return share_poster(meeting);
}

static gsync_status get_key(void *context, const char *key, void *value, size_t capacity, size_t *bytes) {
    const struct poster *poster = &((struct meeting *)context)->poster;
    *bytes = strcmp(key, poster->key) == 0 ? poster->bytes : 0;
    memcpy(value, poster->value, min_size(*bytes, capacity));
    return GSYNC_OK;
}

static gsync_status read_communicator(struct meeting *meeting) {
    int inter = 0;
    TRY(MPI_CALL(Comm_test_inter, meeting->comm, &inter));
    if (inter) return FAIL(GSYNC_ERR_ARGUMENT, "comm is an intercommunicator: use MPI_Intercomm_merge first");
    TRY(MPI_CALL(Comm_rank, meeting->comm, &meeting->rank));
    return MPI_CALL(Comm_size, meeting->comm, &meeting->size);
}

static gsync_status meet(struct meeting *meeting, gsync_group_config config, gsync_group **group) {
    gsync_store store = {sizeof store, meeting, set_key, get_key};
    config.size = sizeof config;
    config.rank = meeting->rank;
    config.world_size = meeting->size;
    config.store = &store;
    if (meeting->size == 1) return gsync_group_create(&config, group);

    /* Whatever the transport, since a duplicate may choose another, and the communicator be gone by then. */
    TRY(mpi_port_open(meeting->comm, (struct mpi_patience){go_on, meeting}));
    if (meeting->rank != 0) {
        TRY(share_poster(meeting));
        if (meeting->poster.error.status != GSYNC_OK)
            return FAIL_RANK(meeting->poster.error.status, 0, "rank 0: %.4000s", meeting->poster.error.text);
    }
    gsync_status status = gsync_group_create(&config, group);
    if (meeting->shared) return status;
    error_save(status, &meeting->poster.error);
    share_poster(meeting);
    return error_restore(&meeting->poster.error);
}

gsync_status gsync_group_from_mpi(int comm, const gsync_group_config *config, gsync_group **group) {
    if (!group) return FAIL(GSYNC_ERR_ARGUMENT, "gsync_group_from_mpi: group is NULL");
    gsync_group_config resolved;
    TRY(group_resolve_config(config, &resolved));
    struct meeting meeting = {.deadline = deadline_in(resolved.timeout_ms * NS_PER_MS)};
    TRY(mpi_communicator(comm, &meeting.comm));
    TRY(mpi_lock());
    gsync_status status = read_communicator(&meeting);
    mpi_unlock();
    return status == GSYNC_OK ? meet(&meeting, resolved, group) : status;
}
