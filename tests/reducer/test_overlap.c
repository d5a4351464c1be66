#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "reducer/model.h"

static void shuffle(size_t *order, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) {
        size_t other = random_below(&seed, i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}

static void wait_until_nothing_is_pending(gsync_reducer *reducer) {
    while (stats_of(reducer).pending_operations) clock_sleep(NS_PER_MS);
}

static void mark_in_any_order(struct rank *self) {
    struct model *model = model_create(20, MIXED_TYPES, 11, 1 + (uint64_t)self->rank);
    gsync_reducer *reducer =
        reducer_for(self, CONFIG(.bucket_bytes = 2000, .no_overlap = self->rank == 2), model->elements);
    CHECK_OK(gsync_reducer_register(reducer, model->tensors, model->count));
    for (int step = 0; step < 4; step++) {
        size_t order[MODEL_TENSORS_MAX] = {0};
        shuffle(order, model->count, (uint64_t)step * 10 + (uint64_t)self->rank);
        model_fill(model, self->rank, step);
        for (size_t i = 0; i < model->count; i++) {
            CHECK_OK(gsync_reducer_mark_ready(reducer, order[i], NULL));
            int32_t own = 1;
            CHECK_OK(gsync_allreduce(self->group, &own, &own, 1, GSYNC_I32, GSYNC_SUM));
            CHECK(own == self->size);
        }
        CHECK_OK(gsync_reducer_synchronize_all(reducer));
        model_check_reduced(model, self->size, step, false);
    }
    gsync_reducer_destroy(reducer);
    model_destroy(model);
}

TEST(ranks_mark_in_different_orders_with_their_own_collectives_in_between) {
    run_ranks((struct ranks){.size = 3, .threads = true}, mark_in_any_order);
    run_ranks((struct ranks){.size = 3, .config.transport = GSYNC_TRANSPORT_TCP}, mark_in_any_order);
}

static void watch_buckets_leave(struct rank *self) {
    enum { COUNT = 1000 };
    for (int no_overlap = 0; no_overlap < 2; no_overlap++) {
        float early[COUNT], late[COUNT];
        gsync_tensor tensors[2];
        const int64_t shape[] = {COUNT};
        CHECK_OK(gsync_tensor_wrap(late, GSYNC_F32, 1, shape, &tensors[0]));
        CHECK_OK(gsync_tensor_wrap(early, GSYNC_F32, 1, shape, &tensors[1]));
        gsync_reducer *reducer =
            reducer_for(self, CONFIG(.bucket_bytes = sizeof early, .no_overlap = no_overlap), 2 * COUNT);
        CHECK_OK(gsync_reducer_register(reducer, tensors, 2));
        for (int i = 0; i < COUNT; i++) early[i] = late[i] = (float)(2 * self->rank);
        CHECK_OK(gsync_reducer_mark_ready(reducer, 1, NULL));
        if (no_overlap) {
            CHECK_OK(gsync_barrier(self->group));
            CHECK(stats_of(reducer).pending_operations == 1 && stats_of(reducer).operations == 0);
        } else {
            wait_until_nothing_is_pending(reducer);
            CHECK(stats_of(reducer).operations == 1 && early[COUNT - 1] == 1 &&
                  late[0] == (float)(2 * self->rank));
        }
        CHECK_OK(gsync_reducer_mark_ready(reducer, 0, NULL));
        if (!no_overlap) wait_until_nothing_is_pending(reducer);
        CHECK_OK(gsync_reducer_synchronize_all(reducer));
        gsync_reducer_stats stats = stats_of(reducer);
        CHECK(early[0] == 1 && late[0] == 1 && stats.pending_operations == 0 && stats.steps == 1);
        CHECK(no_overlap ? stats.hidden_seconds == 0 : stats.hidden_seconds <= stats.communication_seconds);
        gsync_reducer_destroy(reducer);
    }
}

TEST(a_bucket_starts_once_its_tensors_are_marked_unless_overlap_is_off) {
    run_ranks((struct ranks){.size = 2}, watch_buckets_leave);
}

static void leave_some_out(struct rank *self) {
    struct model *model = model_create(12, GSYNC_F32, 12, 3);
    gsync_reducer *reducer = reducer_for(self, CONFIG(.bucket_bytes = 3000), model->elements);
    model_fill(model, self->rank, 0);
    CHECK_OK(gsync_reducer_register(reducer, model->tensors, model->count));
    for (size_t t = 0; t < model->count; t++)
        if (self->rank == 0 || (self->rank == 1 && t % 2))
            CHECK_OK(gsync_reducer_mark_ready(reducer, t, NULL));
    CHECK_OK(gsync_reducer_synchronize_all(reducer));
    for (size_t t = 0; t < model->count; t++)
        for (size_t i = 0; i < model->items[t].count; i++)
            CHECK(model_get(model, t, i) == model_reduced(model, 3, 0, false, t % 2 ? 4 : 6, t, i));

    gsync_tensor tensors[MODEL_TENSORS_MAX];
    memcpy(tensors, model->tensors, sizeof tensors);
    model_fill(model, self->rank, 1);
    if (self->rank == 1) tensors[0].data = tensors[3].data = NULL;
    CHECK_OK(gsync_reducer_sync_tensors(reducer, tensors, model->count));
    for (size_t t = 0; t < model->count; t++)
        for (size_t i = 0; i < model->items[t].count; i++)
            CHECK(model_get(model, t, i) ==
                  (tensors[t].data ? model_reduced(model, 3, 1, false, t == 0 || t == 3 ? 2 : 0, t, i)
                                   : model_value(model, 1, 1, t, i)));
    gsync_reducer_destroy(reducer);
    model_destroy(model);
}

TEST(a_tensor_with_no_gradient_contributes_zeros) { run_ranks((struct ranks){.size = 3}, leave_some_out); }

static void write_into_buckets(struct rank *self) {
    struct model *model = model_create(16, MIXED_TYPES, 13, 2);
    gsync_reducer *reducer = reducer_for(self, CONFIG(.bucket_bytes = 5000), model->elements);
    CHECK_OK(gsync_reducer_register(reducer, model->tensors, model->count));
    /* Rank 0 uses the buckets for all tensors, rank 1 for some and rank 2 for none. */
    for (size_t t = 0; t < model->count; t++)
        if (self->rank == 0 || (self->rank == 1 && t % 3)) {
            CHECK_OK(gsync_reducer_get_bucket_view(reducer, t, &model->tensors[t]));
            CHECK(!model->tensors[t].strides && (model->items[t].count == 0 || model_get(model, t, 0) == 0));
        }
    for (int step = 0; step < 2; step++) {
        model_fill(model, self->rank, step);
        for (size_t t = model->count; step == 0 && t-- > 0;)
            CHECK_OK(gsync_reducer_mark_ready(reducer, t, NULL));
        CHECK_OK(step == 0 ? gsync_reducer_synchronize_all(reducer)
                           : gsync_reducer_sync_tensors(reducer, model->tensors, model->count));
        model_check_reduced(model, self->size, step, false);
    }
    gsync_reducer_destroy(reducer);
    model_destroy(model);
}

TEST(gradients_can_be_written_straight_into_the_buckets) {
    run_ranks((struct ranks){.size = 3}, write_into_buckets);
}

static void taper(struct rank *self) {
    enum { TENSORS = 32, COUNT = 1 << 16 };
    static float values[TENSORS][COUNT];
    const int64_t shape[] = {COUNT};
    gsync_tensor tensors[TENSORS], view;
    for (int t = 0; t < TENSORS; t++)
        CHECK_OK(gsync_tensor_wrap(values[t], GSYNC_F32, 1, shape, &tensors[t]));
    gsync_reducer *reducer = reducer_for(self, CONFIG(.no_overlap = true), (size_t)TENSORS * COUNT);
    CHECK_OK(gsync_reducer_register(reducer, tensors, TENSORS));
    /* 8 MiB of tensors make buckets of 4, 2, 1 and 1 MiB. */
    for (size_t t = TENSORS; t-- > 0;) {
        CHECK_OK(gsync_reducer_get_bucket_view(reducer, t, &view));
        ((float *)view.data)[t] = (float)(2 * self->rank);
        CHECK_OK(gsync_reducer_mark_ready(reducer, t, NULL));
        CHECK(stats_of(reducer).pending_operations == (uint64_t)((t <= 16) + (t <= 8) + (t <= 4) + (t == 0)));
    }
    CHECK_OK(gsync_reducer_synchronize_all(reducer));
    CHECK(((float *)view.data)[0] == 1);
    gsync_reducer_destroy(reducer);
}

TEST(the_last_buckets_of_a_backward_pass_are_smaller) { run_ranks((struct ranks){.size = 2}, taper); }

struct marker {
    gsync_reducer *reducer;
    struct model *model;
    atomic_size_t next;
};

static void *mark_some(void *argument) {
    struct marker *marker = argument;
    for (size_t t; (t = atomic_fetch_add(&marker->next, 1)) < marker->model->count;) {
        CHECK_OK(gsync_reducer_mark_ready(marker->reducer, t, &marker->model->tensors[t]));
        CHECK(stats_of(marker->reducer).pending_operations < 1000);
    }
    return NULL;
}

static void mark_from_threads(struct rank *self) {
    struct model *shapes = model_create(20, GSYNC_F32, 14, 0);
    struct marker marker = {.reducer = reducer_for(self, CONFIG(.bucket_bytes = 1000), shapes->elements)};
    for (size_t t = 0; t < shapes->count; t++) shapes->tensors[t].data = NULL;
    CHECK_OK(gsync_reducer_register(marker.reducer, shapes->tensors, shapes->count));
    for (int step = 0; step < 3; step++) {
        marker.model = model_create(20, GSYNC_F32, 14, (uint64_t)step);
        marker.next = 0;
        model_fill(marker.model, self->rank, step);
        pthread_t threads[3];
        for (int i = 0; i < 3; i++) CHECK(pthread_create(&threads[i], NULL, mark_some, &marker) == 0);
        for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
        CHECK_OK(gsync_reducer_synchronize_all(marker.reducer));
        model_check_reduced(marker.model, self->size, step, false);
        model_destroy(marker.model);
    }
    gsync_reducer_destroy(marker.reducer);
    model_destroy(shapes);
}

TEST(several_threads_mark_tensors_that_lie_elsewhere_in_each_step) {
    run_ranks((struct ranks){.size = 2, .threads = true}, mark_from_threads);
}

enum form { FLAT, LIST, MARKS, FORMS };

static void step_in_form(gsync_reducer *reducer, struct model *model, enum form form) {
    if (form == FLAT)
        CHECK_OK(gsync_reducer_sync(reducer, model->tensors[0].data, model->elements, GSYNC_F32));
    if (form == LIST) CHECK_OK(gsync_reducer_sync_tensors(reducer, model->tensors, model->count));
    if (form != MARKS) return;
    CHECK_OK(gsync_reducer_register(reducer, model->tensors, model->count));
    for (size_t t = 0; t < model->count; t++) CHECK_OK(gsync_reducer_mark_ready(reducer, t, NULL));
    CHECK_OK(gsync_reducer_synchronize_all(reducer));
}

static void update_asynchronously(struct rank *self) {
    for (enum form form = FLAT; form < FORMS; form++) {
        struct model *model =
            form == FLAT ? model_create(1, GSYNC_F32, 15, 0) : model_create(9, MIXED_TYPES, 15, 4);
        gsync_reducer *reducer = reducer_for(
            self, CONFIG(.strategy = (gsync_strategy)form, .async_updates = true, .bucket_bytes = 3000),
            model->elements);
        for (int step = 0; step < 6; step++) {
            model_fill(model, self->rank, step);
            step_in_form(reducer, model, form);
            if (step == 0 || step == 4) model_check_zero(model);
            else model_check_reduced(model, self->size, step - 1, false);
            if (step != 3) continue;
            CHECK_OK(gsync_reducer_drain(reducer));
            model_check_reduced(model, self->size, step, false);
        }
        gsync_reducer_destroy(reducer);
        CHECK_OK(gsync_barrier(self->group));
        model_destroy(model);
    }
}

TEST(an_asynchronous_step_returns_the_previous_result) {
    run_ranks((struct ranks){.size = 3, .threads = true}, update_asynchronously);
}

static void run_ahead(struct rank *self) {
    gsync_reducer *reducer = reducer_for(self, CONFIG(.async_updates = true), 1);
    float value = (float)self->rank;
    if (self->rank == 1) meet_outside(self);
    CHECK_OK(gsync_reducer_sync(reducer, &value, 1, GSYNC_F32));
    if (self->rank == 0) {
        CHECK(stats_of(reducer).pending_operations == 1);
        meet_outside(self);
    }
    wait_until_nothing_is_pending(reducer);
    CHECK_OK(gsync_reducer_drain(reducer));
    CHECK(value == 0.5f && stats_of(reducer).hidden_seconds > 0);
    gsync_reducer_destroy(reducer);
}

TEST(an_asynchronous_step_does_not_wait_for_the_other_ranks) {
    run_ranks((struct ranks){.size = 2}, run_ahead);
}

static bool always(void *context) {
    (void)context;
    return true;
}

static void leave_a_step_unfinished(struct rank *self) {
    const bool *interrupts = self->context;
    struct model *model = model_create(1, GSYNC_F32, 16, 0);
    gsync_reducer *reducer = reducer_for(self, CONFIG(.sum = true), model->elements);
    CHECK_OK(gsync_reducer_register(reducer, model->tensors, 1));
    meet_outside(self);
    if (self->rank == 0) {
        CHECK_OK(gsync_reducer_mark_ready(reducer, 0, NULL));
        clock_sleep(20 * NS_PER_MS);
        if (*interrupts) {
            gsync_set_interrupt_check(always, NULL);
            CHECK_ERROR(gsync_reducer_synchronize_all(reducer), GSYNC_ERR_ABORTED, "interrupt");
            CHECK(gsync_group_status(self->group) == GSYNC_ERR_ABORTED);
        }
        gsync_reducer_destroy(reducer);
    }
    meet_outside(self);
    if (self->rank == 1) {
        CHECK(gsync_reducer_sync_tensors(reducer, model->tensors, 1) != GSYNC_OK);
        gsync_reducer_destroy(reducer);
    }
    model_destroy(model);
}

TEST(an_interrupt_or_a_destroy_ends_a_step_that_waits_in_the_background) {
    for (int i = 0; i < 2; i++)
        run_ranks((struct ranks){.size = 2, .context = &(bool){i}}, leave_a_step_unfinished);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_mark_in_different_orders_with_their_own_collectives_in_between),
        cmocka_unit_test(a_bucket_starts_once_its_tensors_are_marked_unless_overlap_is_off),
        cmocka_unit_test(a_tensor_with_no_gradient_contributes_zeros),
        cmocka_unit_test(gradients_can_be_written_straight_into_the_buckets),
        cmocka_unit_test(the_last_buckets_of_a_backward_pass_are_smaller),
        cmocka_unit_test(several_threads_mark_tensors_that_lie_elsewhere_in_each_step),
        cmocka_unit_test(an_asynchronous_step_returns_the_previous_result),
        cmocka_unit_test(an_asynchronous_step_does_not_wait_for_the_other_ranks),
        cmocka_unit_test(an_interrupt_or_a_destroy_ends_a_step_that_waits_in_the_background),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
