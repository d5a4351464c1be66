#include "reducer/checkpoint/format.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/types.h"
#include "reducer/backend/host_vector.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "saved state is little-endian"
#endif

enum { VERSION = 1, CHECKSUM_BYTES = sizeof(uint64_t), RANKS_MAX = 1 << 20, CHUNK_BYTES = 16 << 10 };

static const char MAGIC[8] = "GSYNCST";

_Static_assert(sizeof(struct state_header) == 96, "the header is part of the format");

struct stored_shape {
    uint32_t dtype, dimensions; /* followed by an int64 for each */
};

struct record {
    struct state_header header;
    const char *shapes, *residual, *parts[PARTS];
    size_t shapes_bytes, copy_bytes;
};

static char *put(char *cursor, const void *data, size_t bytes) {
    return (char *)memcpy(cursor, data, bytes) + bytes;
}

static void complete_header(struct state_header *header, const struct state_place *place) {
    const struct plan *plan = place->plan;
    memcpy(header->magic, MAGIC, sizeof MAGIC);
    header->version = VERSION;
    header->bytes = sizeof *header + CHECKSUM_BYTES;
    if (!plan->bound) return;
    header->tensors = plan->slot_count;
    header->flags |= STATE_HAS_SHAPES | (place->has_residual ? STATE_HAS_RESIDUAL : 0);
    size_t copies = 0;
    for (int part = 0; part < PARTS; part++) {
        header->flags |= place->parts[part] ? 1u << part : 0;
        copies += place->parts[part] ? header->copies : 0;
    }
    for (size_t i = 0; i < plan->slot_count; i++) {
        const struct shape *shape = &plan->slots[i].shape;
        header->bytes += sizeof(struct stored_shape) + (size_t)shape->dimensions * sizeof *shape->extents +
                         copies * shape_bytes(shape) +
                         (place->has_residual ? shape->count * sizeof(float) : 0);
    }
}

static gsync_status write_contents(const struct state_header *header, const struct state_place *place,
                                   char *cursor) {
    const struct plan *plan = place->plan;
    struct space *space = place->space;
    for (size_t i = 0; i < header->tensors; i++) {
        const struct shape *shape = &plan->slots[i].shape;
        cursor = put(cursor, &(struct stored_shape){shape->dtype, (uint32_t)shape->dimensions},
                     sizeof(struct stored_shape));
        cursor = put(cursor, shape->extents, (size_t)shape->dimensions * sizeof *shape->extents);
    }
    for (size_t i = 0; place->has_residual && i < header->tensors; i++) {
        size_t count = plan->slots[i].shape.count;
        if (count) TRY(space->calls->residual_read(space, plan_position(plan, i), count, cursor));
        cursor += count * sizeof(float);
    }
    for (int part = 0; part < PARTS; part++)
        for (int copy = 0; place->parts[part] && copy < (int)header->copies; copy++)
            for (size_t i = 0; i < header->tensors; i++) {
                size_t bytes = shape_bytes(&plan->slots[i].shape);
                gsync_memory from = plan_place(plan, i, place->parts[part]->on[copy]);
                if (bytes) TRY(space->calls->read(space, copy, cursor, from, bytes));
                cursor += bytes;
            }
    return GSYNC_OK;
}

gsync_status state_save(struct state_header header, const struct state_place *place, void *state,
                        size_t capacity, size_t *bytes) {
    if (!bytes) return FAIL(GSYNC_ERR_ARGUMENT, "the size to set is NULL");
    complete_header(&header, place);
    if (state && capacity < header.bytes)
        return FAIL(GSYNC_ERR_ARGUMENT, "the state needs %" PRIu64 " bytes, but the buffer has %zu",
                    header.bytes, capacity);
    if (state) {
        TRY(write_contents(&header, place, put(state, &header, sizeof header)));
        state_reseal(state, header.bytes);
    }
    *bytes = header.bytes;
    return GSYNC_OK;
}

#define DAMAGED(...) FAIL(GSYNC_ERR_CORRUPT, "the saved state is damaged: " __VA_ARGS__)

gsync_status state_record_size(const void *data, size_t bytes, struct state_header *header) {
    if (bytes < sizeof MAGIC || memcmp(data, MAGIC, sizeof MAGIC) != 0)
        return FAIL(GSYNC_ERR_CORRUPT, "this is not gradsync's saved state");
    if (bytes < sizeof *header + CHECKSUM_BYTES) return DAMAGED("it ends after %zu bytes of a record", bytes);
    memcpy(header, data, sizeof *header);
    if (header->version != VERSION)
        return FAIL(GSYNC_ERR_UNSUPPORTED,
                    "the saved state has format version %u, but gradsync %s reads version %d",
                    header->version, gsync_version(), VERSION);
    if (header->bytes < sizeof *header + CHECKSUM_BYTES || header->bytes > bytes)
        return DAMAGED("a record of %" PRIu64 " bytes has %zu", header->bytes, bytes);
    return GSYNC_OK;
}

void state_reseal(void *state, size_t bytes) {
    struct state_header header;
    for (char *data = state; bytes && state_record_size(data, bytes, &header) == GSYNC_OK;
         bytes -= header.bytes) {
        uint64_t checksum = hash_bytes(data, header.bytes - CHECKSUM_BYTES, 0);
        data = put(data + header.bytes - CHECKSUM_BYTES, &checksum, sizeof checksum);
    }
}

struct cursor {
    const char *at, *end;
};

static gsync_status take(struct cursor *cursor, size_t count, size_t size, const char **taken) {
    if (size && count > (size_t)(cursor->end - cursor->at) / size) return DAMAGED("a record is too short");
    *taken = cursor->at;
    cursor->at += count * size;
    return GSYNC_OK;
}

static gsync_status take_shape(void *cursor, size_t index, struct shape *shape) {
    struct stored_shape stored;
    const char *bytes;
    TRY(take(cursor, 1, sizeof stored, &bytes));
    memcpy(&stored, bytes, sizeof stored);
    if (stored.dtype > GSYNC_BF16 || stored.dimensions > GSYNC_MAX_DIMENSIONS)
        return DAMAGED("tensor %zu has no valid type or shape", index);
    *shape = (struct shape){.dtype = (gsync_dtype)stored.dtype, .dimensions = (int)stored.dimensions};
    TRY(take(cursor, stored.dimensions, sizeof *shape->extents, &bytes));
    memcpy(shape->extents, bytes, stored.dimensions * sizeof *shape->extents);
    return shape_measure(shape, index) == GSYNC_OK ? GSYNC_OK : DAMAGED("%s", gsync_last_error());
}

static gsync_status check_header(const struct state_header *header) {
    bool valid = header->rank < header->ranks && header->ranks <= RANKS_MAX && header->flags <= STATE_FLAGS &&
                 header->copies >= 1 && header->copies <= SPACE_DEVICES_MAX;
    if (!(header->flags & STATE_HAS_SHAPES))
        valid &= (header->flags & ~(uint32_t)STATE_OWES_RESULT) == 0 && header->tensors == 0;
    if (header->flags & STATE_IS_FLAT) valid &= header->tensors == 1 && header->kind == STATE_OF_REDUCER;
    if (header->kind == STATE_OF_REDUCER) {
        valid &= !(header->flags & STATE_HAS_ACCUMULATED) && header->copies == 1;
        valid &= !(header->flags & STATE_OWES_RESULT) == !(header->flags & STATE_HAS_IN_FLIGHT);
    }
    if (header->flags & STATE_HAS_IN_FLIGHT) valid &= (header->flags & STATE_OWES_RESULT) != 0;
    for (int part = 0; part < PARTS; part++)
        valid &= isfinite(header->tallies[part].weight) && header->tallies[part].weight >= 0;
    return valid ? GSYNC_OK : DAMAGED("a record's header contradicts itself");
}

/* The checksum is the caller's to check. */
static gsync_status parse_record(const char *data, size_t bytes, struct record *record) {
    struct state_header *header = &record->header;
    TRY(state_record_size(data, bytes, header));
    TRY(check_header(header));
    struct cursor cursor = {data + sizeof *header, data + header->bytes - CHECKSUM_BYTES};
    size_t count = 0;
    record->shapes = cursor.at;
    record->copy_bytes = 0;
    for (size_t i = 0; i < header->tensors; i++) {
        struct shape shape;
        TRY(take_shape(&cursor, i, &shape));
        count += shape.count;
        record->copy_bytes += shape_bytes(&shape);
        if (count > ELEMENTS_MAX) return DAMAGED("it has more than 2^48 elements");
        if (header->flags & STATE_IS_FLAT ? shape.dimensions != 1
                                          : header->kind == STATE_OF_OPTIMIZER && dtype_is_half(shape.dtype))
            return DAMAGED("tensor %zu has no valid type or shape", i);
    }
    record->shapes_bytes = (size_t)(cursor.at - record->shapes);
    TRY(take(&cursor, header->flags & STATE_HAS_RESIDUAL ? count : 0, sizeof(float), &record->residual));
    for (int part = 0; part < PARTS; part++)
        TRY(take(&cursor, header->flags >> part & 1 ? header->copies : 0, record->copy_bytes,
                 &record->parts[part]));
    return cursor.at == cursor.end ? GSYNC_OK : DAMAGED("a record is too long");
}

static gsync_status verify_record(const char *data, size_t bytes, enum state_kind kind,
                                  struct record *record) {
    TRY(state_record_size(data, bytes, &record->header));
    uint64_t checksum, length = record->header.bytes - CHECKSUM_BYTES;
    memcpy(&checksum, data + length, sizeof checksum);
    if (checksum != hash_bytes(data, length, 0)) return DAMAGED("a record's checksum is wrong");
    if (record->header.kind != kind)
        return FAIL(GSYNC_ERR_ARGUMENT, "the saved state is not %s",
                    kind == STATE_OF_REDUCER ? "a reducer's" : "an optimizer's");
    return parse_record(data, bytes, record);
}

static bool is_selected(const struct state_selection *selection, const struct state_header *header) {
    return header->rank % (uint32_t)selection->ranks == (uint32_t)selection->rank;
}

/* A rank that had accumulated nothing by its first save knew no shapes, while others may have. */
static gsync_status merge(struct state_selection *selection, const struct record *record,
                          size_t *shapes_bytes) {
    struct state_header *merged = &selection->header;
    const struct state_header *header = &record->header;
    if (!selection->shapes && header->flags & STATE_HAS_SHAPES) {
        selection->shapes = record->shapes;
        *shapes_bytes = record->shapes_bytes;
        merged->tensors = header->tensors;
        merged->flags |= header->flags & (STATE_IS_FLAT | STATE_HAS_SHAPES);
    }
    bool same = header->ranks == merged->ranks && header->step == merged->step &&
                header->reducer_step == merged->reducer_step &&
                !((header->flags ^ merged->flags) & STATE_OWES_RESULT);
    if (header->flags & STATE_HAS_SHAPES)
        same &= !((header->flags ^ merged->flags) & STATE_IS_FLAT) && record->shapes_bytes == *shapes_bytes &&
                memcmp(record->shapes, selection->shapes, *shapes_bytes) == 0;
    if (!same) return FAIL(GSYNC_ERR_ARGUMENT, "the saved state mixes records of different checkpoints");
    if (!is_selected(selection, header)) return GSYNC_OK;
    merged->flags |= header->flags;
    for (int part = 0; part < PARTS; part++) {
        merged->tallies[part].weight += header->tallies[part].weight;
        merged->tallies[part].micro_batches += header->tallies[part].micro_batches;
    }
    return GSYNC_OK;
}

static gsync_status select_records(struct state_selection *selection, enum state_kind kind, bool *seen) {
    struct record record;
    size_t shapes_bytes = 0;
    for (size_t at = 0; at < selection->bytes; at += record.header.bytes) {
        TRY(verify_record(selection->data + at, selection->bytes - at, kind, &record));
        TRY(merge(selection, &record, &shapes_bytes));
        if (seen[record.header.rank])
            return FAIL(GSYNC_ERR_ARGUMENT, "the saved state holds the record of rank %u twice",
                        record.header.rank);
        seen[record.header.rank] = true;
    }
    for (int rank = selection->rank; rank < (int)selection->header.ranks; rank += selection->ranks)
        if (!seen[rank])
            return FAIL(GSYNC_ERR_ARGUMENT, "rank %d of %d needs the record that rank %d of %u saved",
                        selection->rank, selection->ranks, rank, selection->header.ranks);
    return GSYNC_OK;
}

gsync_status state_select(const void *state, size_t bytes, enum state_kind kind, int rank, int ranks,
                          struct state_selection *selection) {
    if (!state) return FAIL(GSYNC_ERR_ARGUMENT, "the saved state is NULL");
    struct record first;
    TRY(state_record_size(state, bytes, &first.header));
    *selection = (struct state_selection){state,
                                          bytes,
                                          rank,
                                          ranks,
                                          .header.ranks = first.header.ranks,
                                          .header.flags = first.header.flags & STATE_OWES_RESULT,
                                          .header.reducer_step = first.header.reducer_step,
                                          .header.step = first.header.step};
    bool *seen = calloc(min_size(first.header.ranks, RANKS_MAX) + 1, sizeof *seen);
    if (!seen) return FAIL_MEMORY("the saved state");
    gsync_status status = select_records(selection, kind, seen);
    free(seen);
    return status;
}

gsync_status state_adopt_shapes(const struct state_selection *selection, struct plan *plan) {
    if (!selection->shapes) return GSYNC_OK;
    struct cursor cursor = {selection->shapes, selection->data + selection->bytes};
    gsync_status status = plan_adopt(plan, selection->header.tensors, take_shape, &cursor);
    return status == GSYNC_OK ? GSYNC_OK
                              : FAIL(status, "the saved state does not fit: %s", gsync_last_error());
}

/* The stored data has no alignment and the sum may be on a device, so both pass through the stack. The
 * heap could fail, when the old state is already gone. */
static gsync_status add_stored(struct space *space, int device, gsync_memory to, gsync_dtype dtype,
                               const char *stored, size_t bytes) {
    _Alignas(double) char scratch[2 * CHUNK_BYTES];
    struct vector sum = vector_of((gsync_memory){scratch, 0}, dtype, 0);
    struct vector addend = vector_of((gsync_memory){scratch, CHUNK_BYTES}, dtype, 0);
    for (size_t done = 0; done < bytes; done += CHUNK_BYTES) {
        size_t part = min_size(CHUNK_BYTES, bytes - done);
        TRY(space->calls->read(space, device, scratch, memory_at(to, done), part));
        memcpy(scratch + CHUNK_BYTES, stored + done, part);
        host_move(sum, addend, part / dtype_size(dtype), (struct vector_step){1, 1, .add = true});
        TRY(space->calls->write(space, device, memory_at(to, done), scratch, part));
    }
    return GSYNC_OK;
}

struct restoring {
    const struct state_place *place;
    bool filled[PARTS][SPACE_DEVICES_MAX];
};

static gsync_status restore_copy(struct restoring *restoring, int part, int device, const char *stored) {
    const struct plan *plan = restoring->place->plan;
    struct space *space = restoring->place->space;
    for (size_t i = 0; i < plan->slot_count; i++) {
        const struct shape *shape = &plan->slots[i].shape;
        gsync_memory to = plan_place(plan, i, restoring->place->parts[part]->on[device]);
        size_t bytes = shape_bytes(shape);
        if (restoring->filled[part][device]) TRY(add_stored(space, device, to, shape->dtype, stored, bytes));
        else if (bytes) TRY(space->calls->write(space, device, to, stored, bytes));
        stored += bytes;
    }
    restoring->filled[part][device] = true;
    return GSYNC_OK;
}

static gsync_status restore_record(struct restoring *restoring, const struct record *record, bool selected,
                                   bool replicated) {
    const struct state_place *place = restoring->place;
    struct space *space = place->space;
    const char *residual = record->residual;
    bool adds_residual = selected && place->has_residual && record->header.flags & STATE_HAS_RESIDUAL;
    for (size_t i = 0; adds_residual && i < place->plan->slot_count; i++) {
        size_t count = place->plan->slots[i].shape.count;
        if (count) TRY(space->calls->residual_add(space, plan_position(place->plan, i), count, residual));
        residual += count * sizeof(float);
    }
    for (int part = 0; part < PARTS; part++) {
        if (!(record->header.flags >> part & 1) || !place->parts[part]) continue;
        for (int device = 0; replicated && device < space->devices; device++)
            if (!restoring->filled[part][device])
                TRY(restore_copy(restoring, part, device, record->parts[part]));
        for (int copy = 0; !replicated && selected && copy < (int)record->header.copies; copy++)
            TRY(restore_copy(restoring, part, copy % space->devices,
                             record->parts[part] + (size_t)copy * record->copy_bytes));
    }
    return GSYNC_OK;
}

gsync_status state_restore(const struct state_selection *selection, const struct state_place *place,
                           bool replicated) {
    struct space *space = place->space;
    struct restoring restoring = {.place = place};
    if (place->has_residual) TRY(space->calls->residual_clear(space));
    struct record record;
    for (size_t at = 0; at < selection->bytes; at += record.header.bytes) {
        TRY(parse_record(selection->data + at, selection->bytes - at, &record));
        TRY(restore_record(&restoring, &record, is_selected(selection, &record.header), replicated));
    }
    for (int part = 0; part < PARTS; part++)
        for (int device = 0; place->parts[part] && place->plan->slab_bytes && device < space->devices;
             device++)
            if (!restoring.filled[part][device])
                TRY(space->calls->zero(space, device, LANE_CALLER, place->parts[part]->on[device],
                                       place->plan->slab_bytes));
    return GSYNC_OK;
}
