/* The NCCL path. The communicator never blocks, so that every wait is ours and has a deadline. A guard thread
 * aborts it when the group fails, which frees GPUs that wait in a kernel for a dead rank. */
#include <gradsync/collectives.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "base/types.h"
#include "exchange/nccl_api.h"
#include "exchange/state.h"

enum { NCCL_CONSTANTS(DECLARE_CONSTANT) };

/* How long a rank that leaves waits for what it has sent to be taken. */
#define FAREWELL_NS (5 * NS_PER_S)

static struct { NCCL_FUNCTIONS(DECLARE_FUNCTION) } api;
static struct library library = LIBRARY("NCCL", NCCL_FUNCTIONS, api, "libnccl.so.2");

struct nccl {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    ncclComm_t communicator; /* NULL once aborted */
    pthread_t guard;
    bool guarded, closing;
};

gsync_status nccl_load(void) { return library_load(&library); }

static gsync_status check(const gsync_exchange *exchange, unsigned code) {
    if (code == 0 || code == ncclInProgress) return GSYNC_OK;
    return device_blame(
        exchange->ports[0].device,
        FAIL(GSYNC_ERR_DEVICE,
             "NCCL failed: %s (NCCL_DEBUG=WARN says more; GRADSYNC_DEVICE_PATH=own avoids it)",
             api.error_text(code)));
}

/* With the lock held. */
static unsigned state_of(const struct nccl *nccl) {
    unsigned state = 0, code = nccl->communicator ? api.state(nccl->communicator, &state) : 0;
    return code ? code : state;
}

/* With the lock held. NCCL sets the thread's current GPU, which on a thread that has none would be GPU 0. */
static void abort_communicator(gsync_exchange *exchange) {
    struct nccl *nccl = exchange->nccl;
    if (!nccl->communicator) return;
    bool entered = device_enter(exchange->ports[0].device) == GSYNC_OK;
    api.abort(nccl->communicator);
    if (entered) device_leave(exchange->ports[0].device);
    nccl->communicator = NULL;
}

static void *guard(void *argument) {
    gsync_exchange *exchange = argument;
    struct nccl *nccl = exchange->nccl;
    pthread_mutex_lock(&nccl->lock);
    while (!nccl->closing && nccl->communicator) {
        if (exchange_fail(exchange, check(exchange, state_of(nccl))) == GSYNC_OK &&
            gsync_group_status(exchange->group) == GSYNC_OK)
            thread_wait(&nccl->wake, &nccl->lock, CHECK_INTERVAL_NS);
        else abort_communicator(exchange);
    }
    pthread_mutex_unlock(&nccl->lock);
    return NULL;
}

/* With the lock held. Older releases keep a finished call in its thread's own storage until the communicator
 * is next used, and by then that thread may have ended, or be using another. Any query clears it. */
static unsigned poll_call(const struct nccl *nccl) {
    unsigned state = state_of(nccl);
    return state == 0 && nccl->communicator ? api.count(nccl->communicator, &(int){0}) : state;
}

static gsync_status await_call(gsync_exchange *exchange, unsigned code) {
    struct patience patience = {0};
    while (code == ncclInProgress) {
        TRY(exchange_pause(exchange, &patience, "NCCL"));
        pthread_mutex_lock(&exchange->nccl->lock);
        code = poll_call(exchange->nccl);
        pthread_mutex_unlock(&exchange->nccl->lock);
    }
    TRY(check(exchange, code));
    return exchange->group ? gsync_group_status(exchange->group) : GSYNC_OK;
}

/* Waits until NCCL has taken the last call in hand: for a collective, until it is on the stream. One that
 * fails is aborted here, or NCCL's thread might still start it after we have returned. */
static gsync_status settle(gsync_exchange *exchange, unsigned code) {
    struct saved_error error;
    error_save(exchange_fail(exchange, await_call(exchange, code ? code : ncclInProgress)), &error);
    if (error.status == GSYNC_OK) return GSYNC_OK;
    pthread_mutex_lock(&exchange->nccl->lock);
    abort_communicator(exchange);
    pthread_mutex_unlock(&exchange->nccl->lock);
    return error_restore(&error);
}

gsync_status nccl_open(gsync_exchange *exchange) {
    struct nccl *nccl = exchange->nccl = malloc(sizeof *nccl);
    if (!nccl) return FAIL_MEMORY("NCCL");
    *nccl = (struct nccl){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    struct nccl_id id = {0};
    struct nccl_config config = NCCL_CONFIG_OF_2_14;
    if (exchange->rank == 0) TRY(check(exchange, api.unique_id(&id)));
    if (exchange->group) TRY(gsync_broadcast(exchange->group, &id, sizeof id, GSYNC_U8, 0));
    TRY(device_enter(exchange->ports[0].device));
    unsigned code = api.init(&nccl->communicator, exchange->ranks, id, exchange->rank, &config);
    device_leave(exchange->ports[0].device);
    TRY(settle(exchange, code));
    if (!exchange->group) return GSYNC_OK;
    TRY(thread_start("gsync-nccl", guard, exchange, &nccl->guard));
    nccl->guarded = true;
    return GSYNC_OK;
}

static bool finalize(const gsync_exchange *exchange) {
    const struct nccl *nccl = exchange->nccl;
    if (state_of(nccl) != 0 || (exchange->group && gsync_group_status(exchange->group) != GSYNC_OK))
        return false;
    unsigned code = api.finalize(nccl->communicator);
    int64_t deadline = clock_ns() + FAREWELL_NS;
    if (code != 0 && code != ncclInProgress) return false;
    while ((code = state_of(nccl)) == ncclInProgress && clock_ns() < deadline) clock_sleep(NS_PER_MS);
    return code == 0;
}

void nccl_close(gsync_exchange *exchange) {
    struct nccl *nccl = exchange->nccl;
    if (!nccl) return;
    pthread_mutex_lock(&nccl->lock);
    nccl->closing = true;
    pthread_cond_signal(&nccl->wake);
    pthread_mutex_unlock(&nccl->lock);
    if (nccl->guarded) pthread_join(nccl->guard, NULL);
    if (nccl->communicator && device_enter(exchange->ports[0].device) == GSYNC_OK) {
        (finalize(exchange) ? api.destroy : api.abort)(nccl->communicator);
        device_leave(exchange->ports[0].device);
    }
    free(nccl);
}

bool nccl_can_run(const struct call_id *call) {
    if (call->kind == CALL_BROADCAST || call->kind == CALL_ALLGATHER) return true;
    return call->op <= GSYNC_MAX && call->dtype != GSYNC_I16 && call->dtype != GSYNC_U16;
}

static unsigned enqueue(ncclComm_t communicator, const struct device_call *job, CUstream stream) {
    static const unsigned OPS[] = {[GSYNC_SUM] = ncclSum,
                                   [GSYNC_AVG] = ncclAvg,
                                   [GSYNC_PROD] = ncclProd,
                                   [GSYNC_MIN] = ncclMin,
                                   [GSYNC_MAX] = ncclMax};
    static const unsigned TYPES[DTYPE_COUNT] = {
        [GSYNC_F32] = ncclFloat32,   [GSYNC_F64] = ncclFloat64, [GSYNC_F16] = ncclFloat16,
        [GSYNC_BF16] = ncclBfloat16, [GSYNC_I8] = ncclInt8,     [GSYNC_U8] = ncclUint8,
        [GSYNC_I32] = ncclInt32,     [GSYNC_U32] = ncclUint32,  [GSYNC_I64] = ncclInt64,
        [GSYNC_U64] = ncclUint64};
    const struct call_id *call = &job->call;
    void *send = memory_pointer(job->send[0]), *recv = memory_pointer(job->recv[0]);
    size_t bytes = call->count * dtype_size(call->dtype);
    if (call->kind == CALL_BROADCAST)
        return api.broadcast(send, recv, bytes, ncclUint8, call->root, communicator, stream);
    if (call->kind == CALL_ALLGATHER)
        return api.allgather(send, recv, bytes, ncclUint8, communicator, stream);
    return (call->kind == CALL_ALLREDUCE ? api.allreduce : api.reduce_scatter)(
        send, recv, call->count, TYPES[call->dtype], OPS[call->op], communicator, stream);
}

/* NCCL launches from a thread of its own, where cudaStreamPerThread would name another stream than the
 * caller's. So it gets our queue, which the caller's comes before and after. */
gsync_status nccl_run(gsync_exchange *exchange, const struct device_call *call) {
    struct nccl *nccl = exchange->nccl;
    gsync_device *device = exchange->ports[0].device;
    gsync_queue *ours = exchange->ports[0].collecting;
    if (!exchange->group && !nccl->communicator)
        return device_blame(device, FAIL(GSYNC_ERR_STATE, "NCCL was aborted when an earlier call failed"));
    if (exchange->last) TRY(gsync_queue_wait(device, ours, exchange->last)); /* calls keep their order */
    TRY(queue_follow(device, ours, device, call->queues[0]));
    TRY(device_enter(device));
    pthread_mutex_lock(&nccl->lock);
    unsigned code = nccl->communicator ? enqueue(nccl->communicator, call, (CUstream)ours) : 0;
    pthread_mutex_unlock(&nccl->lock);
    device_leave(device);
    TRY(settle(exchange, code));
    exchange->nccl_bytes += call->call.count * dtype_size(call->call.dtype) *
                            (call->call.kind == CALL_REDUCE_SCATTER ? exchange->ranks : 1);
    TRY(queue_mark(device, ours, &exchange->last));
    return gsync_queue_wait(device, call->queues[0], exchange->last);
}
