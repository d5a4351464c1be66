#include "collective/executor.h"

#include <sys/mman.h>

#include "base/array.h"
#include "base/copy.h"
#include "collective/schedule/pipeline.h"
#include "kernels/reduce.h"
#include "transport/connections.h"

/* What this tick moves in one direction between this rank and a peer. */
struct parcel {
    int peer;
    enum direction direction;
    bool done;
    int room, count;
    struct iovec *parts;
    struct transfer transfer;
};

struct executor {
    struct team *team;
    struct mesh mesh;
    struct pipeline pipeline;
    const struct task *task;
    char *scratch;

    struct parcel *parcels; /* room for two a rank */
    size_t parcel_count;
    struct parcel *(*parcel_of)[2]; /* by rank and direction */
    struct iovec *parts;
    size_t parts_capacity;

    const void **operands; /* room for one a rank */
    bool *wide_operands;
};

gsync_status executor_create(struct team *team, struct executor **executor) {
    struct executor *made = calloc(1, sizeof *made);
    if (!made) return FAIL_MEMORY("a group");
    size_t size = team->size;
    made->team = team;
    made->parcels = calloc(2 * size, sizeof *made->parcels);
    made->parcel_of = calloc(size, sizeof *made->parcel_of);
    made->operands = calloc(size, sizeof *made->operands);
    made->wide_operands = calloc(size, sizeof *made->wide_operands);
    void *scratch =
        mmap(NULL, PIPELINE_SCRATCH_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    made->scratch = scratch == MAP_FAILED ? NULL : scratch;
    bool whole = made->parcels && made->parcel_of && made->operands && made->wide_operands && made->scratch;
    gsync_status status = whole ? mesh_create(team, FOR_COLLECTIVES, &made->mesh) : FAIL_MEMORY("a group");
    if (status == GSYNC_OK) *executor = made;
    else executor_destroy(made);
    return status;
}

void executor_destroy(struct executor *executor) {
    if (!executor) return;
    mesh_destroy(&executor->mesh);
    pipeline_destroy(&executor->pipeline);
    if (executor->scratch) munmap(executor->scratch, PIPELINE_SCRATCH_BYTES);
    free(executor->parcels);
    free(executor->parcel_of);
    free(executor->parts);
    free(executor->operands);
    free(executor->wide_operands);
    free(executor);
}

/* Only for a span that is not empty. */
static char *address_of(const struct executor *executor, const struct stage *stage, struct span span) {
    switch (span.space) {
    case SPACE_SEND: return (char *)executor->task->send + span.offset;
    case SPACE_RECV: return executor->task->recv + span.offset;
    case SPACE_WORK: return executor->scratch + stage->work + span.offset;
    default: return executor->scratch + stage->inbox + span.offset;
    }
}

static bool is_transfer(const struct step *step) {
    return step->kind == STEP_SEND || step->kind == STEP_RECV;
}

static struct parcel *parcel_for(struct executor *executor, const struct step *step) {
    enum direction direction = step->kind == STEP_SEND ? OUTGOING : INCOMING;
    struct parcel **known = &executor->parcel_of[step->peer][direction];
    if (*known) return *known;
    struct parcel *parcel = *known = &executor->parcels[executor->parcel_count++];
    parcel->peer = step->peer;
    parcel->direction = direction;
    parcel->done = false;
    parcel->room = parcel->count = 1; /* the header */
    return parcel;
}

static gsync_status make_room_for_parcels(struct executor *executor) {
    const struct pipeline *pipeline = &executor->pipeline;
    size_t parts = 0;
    executor->parcel_count = 0;
    for (const struct stage *stage = pipeline->stages; stage < pipeline->stages + pipeline->stage_count;
         stage++)
        for (const struct step *step = stage->steps; step < stage->steps + stage->count; step++)
            if (is_transfer(step)) parcel_for(executor, step)->room++, parts++;
    if (!ARRAY_RESERVE(executor->parts, executor->parts_capacity, parts + executor->parcel_count))
        return FAIL_MEMORY("a schedule");
    for (size_t i = 0, used = 0; i < executor->parcel_count; used += executor->parcels[i++].room)
        executor->parcels[i].parts = executor->parts + used;
    return GSYNC_OK;
}

static void pack(struct parcel *parcel, char *address, size_t bytes) {
    struct iovec *last = &parcel->parts[parcel->count - 1];
    if (parcel->count > 1 && (char *)last->iov_base + last->iov_len == address) last->iov_len += bytes;
    else parcel->parts[parcel->count++] = (struct iovec){address, bytes};
}

static gsync_status begin_parcels(struct executor *executor) {
    TRY(make_room_for_parcels(executor));
    const struct pipeline *pipeline = &executor->pipeline;
    for (const struct stage *stage = pipeline->stages; stage < pipeline->stages + pipeline->stage_count;
         stage++)
        for (const struct step *step = stage->steps; step < stage->steps + stage->count; step++)
            if (is_transfer(step) && step->span.bytes > 0)
                pack(parcel_for(executor, step), address_of(executor, stage, step->span), step->span.bytes);
    for (struct parcel *parcel = executor->parcels; parcel < executor->parcels + executor->parcel_count;
         parcel++) {
        executor->parcel_of[parcel->peer][parcel->direction] = NULL;
        mesh_begin(&executor->mesh, parcel->peer, parcel->direction, &executor->task->id, parcel->parts,
                   parcel->count, &parcel->transfer);
        if (parcel->direction == OUTGOING) tally(&executor->team->sent_bytes, parcel->transfer.bytes);
    }
    return GSYNC_OK;
}

/* One pass over the parcels. Sets *awaited to a peer that still has to do something, or to NO_RANK. */
static gsync_status advance_parcels(struct executor *executor, bool *moved, int *awaited) {
    *awaited = NO_RANK;
    for (struct parcel *parcel = executor->parcels; parcel < executor->parcels + executor->parcel_count;
         parcel++) {
        if (parcel->done) continue;
        enum transfer_state state;
        TRY(mesh_advance(&executor->mesh, parcel->peer, &parcel->transfer, &state));
        *moved |= state != TRANSFER_WAITING;
        parcel->done = state == TRANSFER_DONE;
        if (!parcel->done) *awaited = parcel->peer;
    }
    return GSYNC_OK;
}

static gsync_status finish_parcels(struct executor *executor) {
    struct mesh *mesh = &executor->mesh;
    struct watchdog watchdog = {0};
    for (int awaited = NO_RANK;;) {
        bool moved = false;
        int was_awaited = awaited;
        TRY(advance_parcels(executor, &moved, &awaited));
        if (moved || awaited == NO_RANK) {
            if (was_awaited != NO_RANK) tally(&executor->team->waited_ns[was_awaited], mesh->backoff.waited);
            mesh_moved(mesh);
            watchdog = (struct watchdog){0};
            if (awaited == NO_RANK) return GSYNC_OK;
        } else if (mesh_idle(mesh)) {
            TRY(watchdog_check(executor->team->health, &executor->task->id, awaited, &watchdog));
            for (size_t i = 0; i < executor->parcel_count; i++)
                if (!executor->parcels[i].done) mesh_await(mesh, &executor->parcels[i].transfer);
            mesh_sleep(mesh);
        }
    }
}

static void combine(const struct executor *executor, const struct step *step, int operands, void *target) {
    const struct task *task = executor->task;
    if (step->kind == STEP_COPY) {
        if (target != executor->operands[0]) copy_bytes(target, executor->operands[0], step->span.bytes);
        return;
    }
    struct reduction reduction = {
        .dtype = task->dtype,
        .op = task->op,
        .divisor = step->kind == STEP_FINISH ? task_divisor(task, executor->team->size) : 1,
        .wide_output = step->span.wide,
        .input_count = operands,
        .output_count = 1,
        .inputs = executor->operands,
        .wide_inputs = dtype_is_half(task->dtype) ? executor->wide_operands : NULL,
        .outputs = &target};
    kernel_reduce(&reduction,
                  step->span.bytes / dtype_size(step->span.wide ? dtype_wide(task->dtype) : task->dtype));
}

static void run_local_steps(struct executor *executor, const struct stage *stage) {
    int operands = 0;
    for (const struct step *step = stage->steps; step < stage->steps + stage->count; step++) {
        if (is_transfer(step) || step->span.bytes == 0) continue;
        char *address = address_of(executor, stage, step->span);
        if (step->kind == STEP_OPERAND) {
            executor->wide_operands[operands] = step->span.wide;
            executor->operands[operands++] = address;
        } else {
            combine(executor, step, operands, address);
            operands = 0;
        }
    }
}

gsync_status executor_run(struct executor *executor, const struct schedule *schedule,
                          const struct problem *problem, bool checked) {
    struct pipeline *pipeline = &executor->pipeline;
    executor->task = problem->task;
    pipeline_start(pipeline, schedule, problem, executor->team->config.pipeline_depth, checked);
    while (pipeline_next(pipeline)) {
        TRY(team_check(executor->team, &problem->task->id));
        TRY(begin_parcels(executor));
        TRY(finish_parcels(executor));
        for (int i = 0; i < pipeline->stage_count; i++) run_local_steps(executor, &pipeline->stages[i]);
    }
    return pipeline->overflowed ? FAIL_MEMORY("a schedule") : GSYNC_OK;
}
