#include "collective/executor.h"

#include <sys/mman.h>

#include "base/array.h"
#include "base/copy.h"
#include "collective/communicator.h"
#include "collective/schedule/pipeline.h"
#include "kernels/reduce.h"
#include "transport/connections.h"

/* A message is everything that this tick moves in one direction between this rank and one peer. */
struct peer_message {
    int peer;
    enum direction direction;
    bool done;
    int room, count;
    struct iovec *parts;
    struct frame_transfer transfer;
};

struct executor {
    struct communicator *comm;
    struct connection_table connections;
    struct block_pipeline pipeline;
    const struct collective_args *args;
    char *scratch;

    struct peer_message *messages; /* room for two a rank */
    size_t message_count;
    struct peer_message *(*message_of)[2]; /* by rank and direction */
    struct iovec *parts;
    size_t parts_capacity;

    const void **operands; /* room for one a rank */
    bool *wide_operands;
};

gsync_status executor_create(struct communicator *comm, struct executor **executor) {
    struct executor *made = *executor = calloc(1, sizeof *made);
    if (!made) return FAIL_MEMORY("a group");
    size_t size = comm->base.size;
    made->comm = comm;
    made->messages = calloc(2 * size, sizeof *made->messages);
    made->message_of = calloc(size, sizeof *made->message_of);
    made->operands = calloc(size, sizeof *made->operands);
    made->wide_operands = calloc(size, sizeof *made->wide_operands);
    void *scratch =
        mmap(NULL, PIPELINE_SCRATCH_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    made->scratch = scratch == MAP_FAILED ? NULL : scratch;
    bool whole = made->messages && made->message_of && made->operands && made->wide_operands && made->scratch;
    return whole ? connections_create(&comm->base, CHANNEL_COLLECTIVES, &made->connections)
                 : FAIL_MEMORY("a group");
}

void executor_destroy(struct executor *executor) {
    if (!executor) return;
    connections_destroy(&executor->connections);
    block_pipeline_destroy(&executor->pipeline);
    if (executor->scratch) munmap(executor->scratch, PIPELINE_SCRATCH_BYTES);
    free(executor->messages);
    free(executor->message_of);
    free(executor->parts);
    free(executor->operands);
    free(executor->wide_operands);
    free(executor);
}

/* The span must not be empty. */
static char *address_of(const struct executor *executor, const struct block_stage *stage,
                        struct plan_span span) {
    switch (span.buffer) {
    case SPAN_IN_SEND: return (char *)executor->args->send + span.offset;
    case SPAN_IN_RECV: return executor->args->recv + span.offset;
    case SPAN_IN_WORK: return executor->scratch + stage->work + span.offset;
    default: return executor->scratch + stage->inbox + span.offset;
    }
}

static bool is_transfer(const struct plan_step *step) {
    return step->kind == STEP_SEND || step->kind == STEP_RECV;
}

static struct peer_message *message_for(struct executor *executor, const struct plan_step *step) {
    enum direction direction = step->kind == STEP_SEND ? OUTGOING : INCOMING;
    struct peer_message **known = &executor->message_of[step->peer][direction];
    if (*known) return *known;
    struct peer_message *message = *known = &executor->messages[executor->message_count++];
    message->peer = step->peer;
    message->direction = direction;
    message->done = false;
    message->room = message->count = 1; /* the header */
    return message;
}

static gsync_status reserve_parts(struct executor *executor) {
    const struct block_pipeline *pipeline = &executor->pipeline;
    size_t parts = 0;
    executor->message_count = 0;
    for (const struct block_stage *stage = pipeline->stages; stage < pipeline->stages + pipeline->stage_count;
         stage++)
        for (const struct plan_step *step = stage->steps; step < stage->steps + stage->count; step++)
            if (is_transfer(step)) message_for(executor, step)->room++, parts++;
    if (!ARRAY_RESERVE(executor->parts, executor->parts_capacity, parts + executor->message_count))
        return FAIL_MEMORY("a schedule");
    for (size_t i = 0, used = 0; i < executor->message_count; used += executor->messages[i++].room)
        executor->messages[i].parts = executor->parts + used;
    return GSYNC_OK;
}

static void pack(struct peer_message *message, char *address, size_t bytes) {
    struct iovec *last = &message->parts[message->count - 1];
    if (message->count > 1 && (char *)last->iov_base + last->iov_len == address) last->iov_len += bytes;
    else message->parts[message->count++] = (struct iovec){address, bytes};
}

static gsync_status begin_messages(struct executor *executor) {
    TRY(reserve_parts(executor));
    const struct block_pipeline *pipeline = &executor->pipeline;
    for (const struct block_stage *stage = pipeline->stages; stage < pipeline->stages + pipeline->stage_count;
         stage++)
        for (const struct plan_step *step = stage->steps; step < stage->steps + stage->count; step++)
            if (is_transfer(step) && step->span.bytes > 0)
                pack(message_for(executor, step), address_of(executor, stage, step->span), step->span.bytes);
    for (struct peer_message *message = executor->messages;
         message < executor->messages + executor->message_count; message++) {
        executor->message_of[message->peer][message->direction] = NULL;
        connections_begin(&executor->connections, message->peer, message->direction,
                          &executor->args->signature, message->parts, message->count, &message->transfer);
        if (message->direction == OUTGOING) counter_add(&executor->comm->sent_bytes, message->transfer.bytes);
    }
    return GSYNC_OK;
}

/* Advances each unfinished message once. Sets *awaited to a peer whose message is still unfinished, or to
 * NO_RANK. */
static gsync_status advance_messages(struct executor *executor, bool *moved, int *awaited) {
    *awaited = NO_RANK;
    for (struct peer_message *message = executor->messages;
         message < executor->messages + executor->message_count; message++) {
        if (message->done) continue;
        enum frame_state state;
        TRY(connections_advance(&executor->connections, message->peer, &message->transfer, &state));
        *moved |= state != FRAME_WAITING;
        message->done = state == FRAME_DONE;
        if (!message->done) *awaited = message->peer;
    }
    return GSYNC_OK;
}

/* Returns a peer whose message has not begun to arrive, or NO_RANK. Only then does idle time count as
 * waiting. A pause in the middle of a message is the link's, and counts as moving data. */
static int find_silent_peer(const struct executor *executor) {
    for (size_t i = executor->message_count; i-- > 0;) {
        const struct peer_message *message = &executor->messages[i];
        if (message->direction == INCOMING && !message->done && message->transfer.next == 0)
            return message->peer;
    }
    return NO_RANK;
}

static gsync_status finish_messages(struct executor *executor) {
    struct connection_table *connections = &executor->connections;
    struct watchdog watchdog = {0};
    for (;;) {
        bool moved = false;
        int awaited;
        int silent = connections->backoff.waited ? find_silent_peer(executor) : NO_RANK;
        TRY(advance_messages(executor, &moved, &awaited));
        if (moved || awaited == NO_RANK) {
            if (silent != NO_RANK)
                timing_add_wait(executor->comm->timing, executor->args->signature.number, silent,
                                &connections->backoff);
            connections_progressed(connections);
            watchdog = (struct watchdog){0};
            if (awaited == NO_RANK) return GSYNC_OK;
        } else if (connections_idle(connections)) {
            TRY(watchdog_check(executor->comm->base.health, &executor->args->signature, awaited, &watchdog));
            for (size_t i = 0; i < executor->message_count; i++)
                if (!executor->messages[i].done)
                    connections_watch(connections, &executor->messages[i].transfer);
            connections_sleep(connections);
        }
    }
}

static void reduce_operands(const struct executor *executor, const struct plan_step *step, int operands,
                            void *target) {
    const struct collective_args *args = executor->args;
    struct reduction reduction = {
        .dtype = args->dtype,
        .op = args->op,
        .divisor = step->kind == STEP_FINISH ? args_divisor(args, executor->comm->base.size) : 1,
        .wide_output = step->span.wide,
        .input_count = operands,
        .output_count = 1,
        .inputs = executor->operands,
        .wide_inputs = dtype_is_half(args->dtype) ? executor->wide_operands : NULL,
        .outputs = &target};
    kernel_reduce(&reduction,
                  step->span.bytes / dtype_size(step->span.wide ? dtype_wide(args->dtype) : args->dtype));
}

static void run_local_steps(struct executor *executor, const struct block_stage *stage) {
    int operands = 0;
    for (const struct plan_step *step = stage->steps; step < stage->steps + stage->count; step++) {
        if (is_transfer(step) || step->span.bytes == 0) continue;
        char *address = address_of(executor, stage, step->span);
        if (step->kind == STEP_OPERAND) {
            executor->wide_operands[operands] = step->span.wide;
            executor->operands[operands++] = address;
            continue;
        }
        if (step->kind != STEP_COPY) reduce_operands(executor, step, operands, address);
        else if (address != executor->operands[0])
            copy_bytes(address, executor->operands[0], step->span.bytes);
        operands = 0;
    }
}

gsync_status executor_run(struct executor *executor, const struct schedule *schedule,
                          const struct schedule_args *params, bool checked) {
    struct block_pipeline *pipeline = &executor->pipeline;
    executor->args = params->args;
    block_pipeline_start(pipeline, schedule, params, executor->comm->base.config.pipeline_depth, checked);
    while (block_pipeline_next(pipeline)) {
        TRY(transport_check_health(&executor->comm->base, &params->args->signature));
        TRY(begin_messages(executor));
        TRY(finish_messages(executor));
        for (int i = 0; i < pipeline->stage_count; i++) run_local_steps(executor, &pipeline->stages[i]);
    }
    return pipeline->out_of_memory ? FAIL_MEMORY("a schedule") : GSYNC_OK;
}
