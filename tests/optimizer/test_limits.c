/* The reducer and the optimizer at their limits, and under caps on memory and file size. */
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "optimizer/trainer.h"
#include "reducer/checkpoint/format.h"
#include "support/holdings.h"

enum { ROOM_BYTES = 96 << 20, HUGE_COUNT = 1 << 26 };

static const int64_t ONE = 1, HUGE_SHAPE = HUGE_COUNT;

/* Leaves ROOM_BYTES of address space. */
static void cap_memory(void) {
    char pages[32];
    FILE *statm = fopen("/proc/self/statm", "re");
    CHECK(statm && fgets(pages, sizeof pages, statm) && fclose(statm) == 0);
    rlim_t bytes = strtoull(pages, NULL, 10) * (rlim_t)getpagesize() + ROOM_BYTES;
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){bytes, bytes}) == 0);
}

static void sync_many_tensors(struct rank *self) {
    enum { MANY = 100000 };
    static float values[MANY];
    static gsync_tensor tensors[MANY];
    static const int64_t SHAPE[GSYNC_MAX_DIMENSIONS] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    for (int i = 0; i < MANY; i++) {
        values[i] = (float)(i + 2 * self->rank);
        CHECK_OK(gsync_tensor_wrap(&values[i], GSYNC_F32, GSYNC_MAX_DIMENSIONS, SHAPE, &tensors[i]));
    }
    gsync_reducer *reducer = reducer_for(self, CONFIG(0), MANY);
    CHECK_ERROR(gsync_reducer_sync_tensors(reducer, tensors, MANY), GSYNC_ERR_ARGUMENT,
                "max_tensors of 16384");
    gsync_reducer_destroy(reducer);
    reducer = reducer_for(self, CONFIG(.max_tensors = MANY), MANY);
    CHECK_OK(gsync_reducer_sync_tensors(reducer, tensors, MANY));
    for (int i = 0; i < MANY; i++) CHECK(values[i] == (float)(i + 1));
    gsync_reducer_destroy(reducer);
}

TEST(max_tensors_can_be_raised_far_past_its_default) {
    run_ranks((struct ranks){.size = 2}, sync_many_tensors);
}

static void create_under_a_cap(struct rank *self) {
    gsync_reducer_config config = *(const gsync_reducer_config *)self->context;
    config.size = sizeof config;
    if (self->rank == 1) cap_memory();
    else config.max_tensors = 0;
    gsync_reducer *reducer = NULL;
    gsync_status status = gsync_reducer_create(self->group, &config, self->rank ? HUGE_COUNT : 1, &reducer);
    if (self->rank == 0 && status == GSYNC_OK) status = gsync_reducer_sync(reducer, NULL, 0, GSYNC_F32);
    if (self->rank == 0 && status == GSYNC_OK) status = gsync_reducer_drain(reducer);
    CHECK_ERROR(status, GSYNC_ERR_MEMORY, "memory");
    gsync_reducer_destroy(reducer);
}

TEST(a_reducer_that_one_rank_has_no_memory_for_fails_on_all) {
    gsync_reducer_config configs[] = {{.async_updates = true},
                                      {.compression = "int8"},
                                      {.strategy = GSYNC_STRATEGY_ALLGATHER, .bucket_bytes = ROOM_BYTES},
                                      {.max_tensors = TENSORS_MAX}};
    for (size_t c = 0; c < COUNT_OF(configs); c++)
        run_ranks((struct ranks){.size = 2, .context = &configs[c]}, create_under_a_cap);
}

static void fit_under_a_cap(struct rank *self) {
    cap_memory();
    gsync_reducer_destroy(
        reducer_for(self, CONFIG(.async_updates = true, .bucket_bytes = 4096), ROOM_BYTES / 16));

    float value = 1;
    gsync_tensor small = floats(&value, &ONE), huge = floats(NULL, &HUGE_SHAPE);
    gsync_reducer *reducer =
        reducer_for(self, CONFIG(.strategy = GSYNC_STRATEGY_REDUCE_SCATTER, .shard_only = true), HUGE_COUNT);
    CHECK_ERROR(gsync_reducer_register(reducer, &huge, 1), GSYNC_ERR_MEMORY, "memory");
    CHECK_OK(gsync_reducer_sync_tensors(reducer, &small, 1));
    gsync_reducer_destroy(reducer);
}

TEST(a_reducer_takes_only_what_its_types_and_tensors_need) {
    run_ranks((struct ranks){.size = 1}, fit_under_a_cap);
}

static void select_under_a_cap(__attribute__((unused)) struct rank *self) {
    enum { K = ROOM_BYTES / 8 };
    float *values = calloc(K, 3 * sizeof *values);
    CHECK(values);
    cap_memory();
    CHECK_ERROR(gsync_topk(values, K, GSYNC_F32, K - 1, values + K, (int32_t *)values + 2 * (size_t)K),
                GSYNC_ERR_MEMORY, "top-k");
    free(values);
}

TEST(top_k_without_room_for_its_candidates_is_refused) {
    run_ranks((struct ranks){.size = 1, .no_group = true}, select_under_a_cap);
}

/* A record of one tensor and no arrays: its header, the shape and a checksum. */
struct bare_record {
    struct state_header header;
    uint32_t dtype, dimensions;
    int64_t extent;
    uint64_t checksum;
};

static gsync_status load_sealed(gsync_optimizer *optimizer, struct bare_record record) {
    state_reseal(&record, sizeof record);
    return gsync_optimizer_load(optimizer, &record, sizeof record);
}

static void load_huge_sizes(struct rank *self) {
    const struct bare_record good = {
        {"GSYNCST", 1, STATE_OF_OPTIMIZER, sizeof good, .ranks = 1, STATE_HAS_SHAPES, 1, .tensors = 1},
        GSYNC_F32,
        1,
        .extent = 1};
    struct trainer trainer = trainer_create(self, CONFIG(0), OPTIONS(0, 0), ELEMENTS_MAX);
    int mappings = holdings_now().shared_mappings;
    cap_memory();
    struct bare_record bad;
#define REFUSED(field, value, status, words) \
    bad = good, bad.field = value;           \
    CHECK_ERROR(load_sealed(trainer.optimizer, bad), status, words)
    REFUSED(header.bytes, UINT64_MAX, GSYNC_ERR_CORRUPT, "a record of");
    REFUSED(header.ranks, UINT32_MAX, GSYNC_ERR_CORRUPT, "contradicts");
    REFUSED(header.ranks, 1 << 20, GSYNC_ERR_ARGUMENT, "needs the record");
    REFUSED(header.copies, UINT32_MAX, GSYNC_ERR_CORRUPT, "contradicts");
    REFUSED(header.tensors, UINT64_MAX, GSYNC_ERR_CORRUPT, "too short");
    REFUSED(header.flags, STATE_HAS_SHAPES | STATE_HAS_ACCUMULATED, GSYNC_ERR_CORRUPT, "too short");
    REFUSED(dimensions, UINT32_MAX, GSYNC_ERR_CORRUPT, "no valid type or shape");
    REFUSED(extent, INT64_MAX, GSYNC_ERR_CORRUPT, "2^48");
    REFUSED(extent, (int64_t)ELEMENTS_MAX, GSYNC_ERR_MEMORY, "cannot allocate");
    REFUSED(extent, ROOM_BYTES / 6, GSYNC_ERR_MEMORY, "memory"); /* the first flat buffer fits */
    CHECK(holdings_now().shared_mappings == mappings);
    CHECK_OK(load_sealed(trainer.optimizer, good));
    trainer_destroy(&trainer);
}

TEST(a_record_that_claims_huge_sizes_is_refused_and_changes_nothing) {
    run_ranks((struct ranks){.size = 1}, load_huge_sizes);
}

static size_t save_after_small_step(gsync_reducer *reducer, char *record, size_t capacity) {
    double values[] = {1, 2, 3};
    size_t bytes;
    CHECK_OK(gsync_reducer_sync(reducer, values, COUNT_OF(values), GSYNC_F64));
    CHECK_OK(gsync_reducer_save(reducer, record, capacity, &bytes));
    return bytes;
}

/* The saved buffer is of doubles, for which a new reducer has set too little aside. */
static void load_flat_under_a_cap(struct rank *self) {
    enum { COUNT = ROOM_BYTES / 4, RECORD_BYTES = 1024 };
    gsync_reducer *reducers[2];
    for (int i = 0; i < 2; i++)
        reducers[i] = reducer_for(self, CONFIG(.async_updates = true, .element_size = 2), COUNT);
    struct bare_record record = {{"GSYNCST", 1, STATE_OF_REDUCER, sizeof record, .ranks = 1,
                                  STATE_HAS_SHAPES | STATE_IS_FLAT, 1, .tensors = 1},
                                 GSYNC_F64,
                                 1,
                                 COUNT,
                                 0};
    state_reseal(&record, sizeof record);
    cap_memory();
    CHECK_ERROR(gsync_reducer_load(reducers[0], &record, sizeof record), GSYNC_ERR_MEMORY, "memory");
    char saved[2][RECORD_BYTES];
    size_t bytes = save_after_small_step(reducers[0], saved[0], RECORD_BYTES);
    CHECK(save_after_small_step(reducers[1], saved[1], RECORD_BYTES) == bytes);
    CHECK(memcmp(saved[0], saved[1], bytes) == 0);
    for (int i = 0; i < 2; i++) gsync_reducer_destroy(reducers[i]);
}

TEST(a_reducer_that_had_no_memory_for_a_load_goes_on_like_one_that_never_tried) {
    run_ranks((struct ranks){.size = 1}, load_flat_under_a_cap);
}

static void sync_under_a_cap(struct rank *self) {
    struct trainer trainer = trainer_create(self, CONFIG(0), OPTIONS(0, 0), HUGE_COUNT);
    gsync_tensor tensor = floats(NULL, self->rank == 1 ? &HUGE_SHAPE : &ONE);
    if (self->rank == 1) {
        cap_memory();
        CHECK_ERROR(gsync_optimizer_accumulate(trainer.optimizer, &tensor, 1), GSYNC_ERR_MEMORY, "memory");
    }
    CHECK_OK(gsync_barrier(self->group));
    meet_outside(self);
    CHECK_ERROR(gsync_optimizer_sync(trainer.optimizer, &tensor, 1, NULL), GSYNC_ERR_MEMORY, "memory");
    meet_outside(self);
    trainer_destroy(&trainer);
}

TEST(a_sync_that_one_rank_has_no_memory_for_fails_on_all) {
    run_ranks((struct ranks){.size = 2}, sync_under_a_cap);
}

static void write_under_a_cap(struct rank *self) {
    enum { FILE_BYTES = 2048 };
    static const char STATE[] = "limits.state", TRACE[] = "limits.trace";
    static float values[FILE_BYTES];
    static const int64_t LENGTH = FILE_BYTES;
    gsync_tensor tensor = floats(values, &LENGTH);
    setenv("GRADSYNC_TRACE_FILE", TRACE, 1);
    struct trainer trainer = trainer_create(self, CONFIG(0), OPTIONS(0, 0), FILE_BYTES);
    for (int step = 0; step < 20; step++) {
        CHECK_OK(gsync_optimizer_accumulate(trainer.optimizer, &tensor, 1));
        /* The cap holds for shared memory too, which has all been allocated by now. */
        if (step == 0) CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){FILE_BYTES, FILE_BYTES}) == 0);
        CHECK_OK(gsync_optimizer_sync(trainer.optimizer, &tensor, 1, NULL));
    }
    CHECK_OK(gsync_optimizer_save_file(trainer.optimizer, STATE));
    CHECK_OK(gsync_optimizer_accumulate(trainer.optimizer, &tensor, 1));
    CHECK_ERROR(gsync_optimizer_save_file(trainer.optimizer, STATE), GSYNC_ERR_SYSTEM, "File too large");
    CHECK_OK(gsync_optimizer_load_file(trainer.optimizer, STATE));
    CHECK(!gsync_optimizer_should_sync(trainer.optimizer));
    trainer_destroy(&trainer);
    meet_outside(self);
    struct stat trace;
    if (self->rank == 0)
        CHECK(stat(TRACE, &trace) == 0 && trace.st_size <= FILE_BYTES && unlink(TRACE) == 0 &&
              unlink(STATE) == 0);
}

TEST(a_cap_on_file_size_keeps_the_last_checkpoint_and_raises_no_signal) {
    run_ranks((struct ranks){.size = 2}, write_under_a_cap);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(max_tensors_can_be_raised_far_past_its_default),
        cmocka_unit_test(a_reducer_that_one_rank_has_no_memory_for_fails_on_all),
        cmocka_unit_test(a_reducer_takes_only_what_its_types_and_tensors_need),
        cmocka_unit_test(top_k_without_room_for_its_candidates_is_refused),
        cmocka_unit_test(a_record_that_claims_huge_sizes_is_refused_and_changes_nothing),
        cmocka_unit_test(a_reducer_that_had_no_memory_for_a_load_goes_on_like_one_that_never_tried),
        cmocka_unit_test(a_sync_that_one_rank_has_no_memory_for_fails_on_all),
        cmocka_unit_test(a_cap_on_file_size_keeps_the_last_checkpoint_and_raises_no_signal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
