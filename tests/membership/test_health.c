/* The failure detector, the control overlay, group health and the watchdog. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "membership/state.h"
#include "os/fd.h"
#include "support/jobs.h"
#include "support/sockets.h"

static void dial_everybody(struct rank *self) {
    struct health *health = open_world(self);
    for (int member = 0; member < self->size; member++) CHECK(job_member(health->job, member)->host == 0);
    CHECK(job_member(health->job, self->rank)->pid == getpid());
    for (enum route route = ROUTE_TCP; route <= ROUTE_UNIX; route++) {
        for (int rank = 0; rank < self->size; rank++) {
            int fd = -1;
            if (rank == self->rank) continue;
            CHECK_OK(job_dial(health, rank, route, route, &fd));
            CHECK(send(fd, &self->rank, sizeof self->rank, 0) == sizeof self->rank);
            fd_close(&fd);
        }
        for (int i = 1; i < self->size; i++) {
            int rank = route == ROUTE_TCP ? NO_RANK : (self->rank + i) % self->size, said = -1;
            int fd = job_take(health, route, 30 * NS_PER_S, &rank);
            CHECK(fd >= 0 && poll(&(struct pollfd){fd, POLLIN, 0}, 1, 30000) == 1);
            CHECK(recv(fd, &said, sizeof said, 0) == sizeof said && said == rank);
            fd_close(&fd);
        }
    }
    CHECK(job_take(health, 0, 0, &(int){NO_RANK}) == -1);
    CHECK_OK(health_error(health));
    health_destroy(health);
}

TEST(connections_reach_the_rank_and_channel_that_were_dialled) {
    run_ungrouped((struct ranks){.size = 1}, dial_everybody);
    run_ungrouped((struct ranks){.size = 8}, dial_everybody);
    run_ungrouped((struct ranks){.size = 5, .threads = true}, dial_everybody);
}

static void lose_one(struct rank *self) {
    int victim = *(int *)self->context, last = self->size - 1, bystanders[] = {last - 1, last};
    struct health *world = open_world(self), *pair = NULL, *reversed;
    int members[TEST_RANKS_MAX];
    for (int rank = 0; rank < self->size; rank++) members[rank] = last - rank;
    CHECK_OK(health_create(world->job, 2, members, self->size, 60000, NULL, &reversed));
    if (self->rank >= bystanders[0])
        CHECK_OK(health_create(world->job, 3, bystanders, 2, 60000, NULL, &pair));
    meet_outside(self);
    if (self->rank == victim) {
        if (fork() == 0) clock_sleep(3 * NS_PER_S), _exit(0); /* a worker must not hide the death */
        raise(SIGKILL);
    }
    int64_t start = clock_ns();
    CHECK_ERROR(wait_in(world, barrier_call(1), NO_RANK), GSYNC_ERR_PEER, "died");
    CHECK(gsync_last_error_rank() == victim && clock_ns() - start < 2500 * NS_PER_MS);
    CHECK(health_error(reversed) == GSYNC_ERR_PEER && gsync_last_error_rank() == last - victim);
    CHECK(health_is_gone(world, victim) && (!pair || health_error(pair) == GSYNC_OK));
    health_destroy(pair), health_destroy(reversed), health_destroy(world);
}

TEST(a_death_is_named_by_the_groups_that_hold_the_rank_and_no_others) {
    run_ungrouped((struct ranks){.size = 3, .killed = 1, .context = &(int){0}}, lose_one);
    run_ungrouped((struct ranks){.size = 24, .killed = 1 << 7, .context = &(int){7}}, lose_one);
}

static void fail_early(struct rank *self) {
    struct health *world = open_world(self);
    if (self->rank != 1) CHECK_ERROR(wait_in(world, barrier_call(1), 1), GSYNC_ERR_ABORTED, "second");
    struct health *late = create_health(world->job, 2, 60000, NULL),
                  *sibling = create_health(world->job, 3, 60000, late);
    if (self->rank == 1) {
        CHECK(health_fail(sibling, FAIL(GSYNC_ERR_MEMORY, "first")) == GSYNC_ERR_MEMORY);
        CHECK_OK(health_error(world));
        health_fail(world, FAIL(GSYNC_ERR_ABORTED, "second"));
    }
    CHECK_ERROR(health_fail(late, FAIL(GSYNC_ERR_SYSTEM, "third")), GSYNC_ERR_MEMORY, "first");
    CHECK(self->rank == 1 || gsync_last_error_rank() == 1);
    CHECK_ERROR(health_error(sibling), GSYNC_ERR_MEMORY, "first");
    health_destroy(sibling), health_destroy(late), health_destroy(world);
}

TEST(the_first_failure_sticks_and_reaches_siblings_created_later) {
    run_ungrouped((struct ranks){.size = 4, .threads = true}, fail_early);
}

static void fail_after_finishing(struct rank *self) {
    struct health *health = open_world(self);
    struct call_signature finished = barrier_call(5), next = barrier_call(6);
    if (self->rank == 0)
        atomic_store(&health->finished, 5), health_fail(health, FAIL(GSYNC_ERR_ABORTED, "enough"));
    while (health_error(health) == GSYNC_OK) clock_sleep(NS_PER_MS);
    if (self->rank == 1) CHECK_OK(watchdog_check(health, &finished, 0, &(struct watchdog){0}));
    CHECK_ERROR(watchdog_check(health, &next, 0, &(struct watchdog){0}), GSYNC_ERR_ABORTED, "enough");
    /* This is as if the rank had been kept from running since its last check. */
    struct watchdog descheduled = {.waited.last = clock_ns() - NS_PER_S};
    if (self->rank == 1) CHECK_OK(watchdog_check(health, &finished, 0, &descheduled));
    CHECK_ERROR(wait_in(health, finished, 0), GSYNC_ERR_ABORTED, "enough");
    health_destroy(health);
}

TEST(a_call_that_the_failing_rank_had_finished_gets_time_to_end) {
    run_ungrouped((struct ranks){.size = 2}, fail_after_finishing);
}

/* Waits for longer than the grace period after a death, and checks that the watchdog allows it. */
static void keep_waiting(struct health *health, struct call_signature call, int rank,
                         struct watchdog watchdog) {
    for (int i = 0; i < 35; i++, clock_sleep(20 * NS_PER_MS))
        CHECK_OK(watchdog_check(health, &call, rank, &watchdog));
}

static void leave_early(struct rank *self) {
    struct health *health = open_world(self);
    atomic_store(&health->finished, 5);
    if (self->rank != 2) {
        while (!health_is_gone(health, 2)) clock_sleep(NS_PER_MS);
        keep_waiting(health, barrier_call(5), 2, (struct watchdog){0});
        barrier_of_some(self, self->size - 1);
        CHECK_ERROR(wait_in(health, barrier_call(6), NO_RANK), GSYNC_ERR_PEER, "left the group after #5");
    }
    health_destroy(health);
}

TEST(leaving_fails_only_calls_that_the_rank_did_not_make) {
    run_ungrouped((struct ranks){.size = 4, .threads = true}, leave_early);
}

/* Member 0 of a job with no job thread finds member 2's port closed, and never hears how far it came. */
static void miss_a_leave_message(struct rank *self) {
    enum peer_state state = self->rank == 0 ? PEER_LEFT : PEER_UNREACHABLE;
    struct job *job;
    CHECK_OK(job_allocate(&(struct bootstrap_config){.size = 3, .launch_size = 3}, &job));
    struct health *health = create_health(job, WORLD_ID, 60000, NULL);
    machine_declare(&job->machine, 2, state);
    keep_waiting(health, barrier_call(1), 1, (struct watchdog){0});
    if (state == PEER_UNREACHABLE)
        CHECK_ERROR(wait_in(health, barrier_call(1), 2), GSYNC_ERR_PEER, "cannot be reached");
    health_destroy(health), job_release(job);
}

TEST(a_rank_found_gone_is_blamed_only_by_those_who_wait_for_it) {
    run_ungrouped((struct ranks){.size = 2}, miss_a_leave_message);
}

static void await_last_data(struct rank *self) {
    struct health *health = open_world(self);
    struct call_signature receive = {.kind = CALL_RECV};
    if (self->rank == 0) {
        while (!health_is_gone(health, 1)) clock_sleep(NS_PER_MS);
        keep_waiting(health, receive, 1, (struct watchdog){.answered = true});
        CHECK_ERROR(wait_in(health, receive, 1), GSYNC_ERR_PEER, "left the group");
    }
    health_destroy(health);
}

TEST(a_sender_that_has_left_gets_time_to_resend_its_data) {
    run_ungrouped((struct ranks){.size = 2}, await_last_data);
}

static void *resume_later(void *pid) {
    clock_sleep(800 * NS_PER_MS);
    kill(*(const int *)pid, SIGCONT);
    return NULL;
}

/* Rank 0 queues more control messages than a socket holds, as happens when a thousand ranks leave at once. */
static void leave_beside_a_slow_rank(struct rank *self) {
    struct health *health = open_world(self);
    meet_outside(self);
    if (self->rank == 1) {
        while (!health_is_gone(health, 0)) clock_sleep(NS_PER_MS);
        CHECK_OK(health_error(health));
        health_destroy(health);
        return;
    }
    int slow = job_member(health->job, 1)->pid;
    pthread_t thread;
    kill(slow, SIGSTOP);
    for (int id = 2; id < 5000; id++) health_destroy(create_health(health->job, id, 60000, NULL));
    pthread_create(&thread, NULL, resume_later, &slow);
    health_destroy(health);
    pthread_join(thread, NULL);
}

TEST(a_rank_that_leaves_is_not_taken_for_dead_by_one_that_is_slow_to_listen) {
    run_ungrouped((struct ranks){.size = 2}, leave_beside_a_slow_rank);
}

static void receive_from_one_who_left(struct rank *self) {
    struct health *health = open_world(self);
    if (self->rank == 0)
        CHECK_ERROR(wait_in(health, (struct call_signature){.kind = CALL_RECV}, NO_RANK), GSYNC_ERR_PEER,
                    "recv: rank ");
    health_destroy(health);
}

TEST(a_receive_fails_when_no_sender_is_left) {
    run_ungrouped((struct ranks){.size = 3}, receive_from_one_who_left);
}

static void disagree(struct rank *self) {
    struct health *health = open_world(self);
    struct call_signature call = {
        .number = 9, .kind = CALL_ALLREDUCE, .count = self->rank == 3 ? 1000 : 1024};
    CHECK_ERROR(wait_in(health, call, NO_RANK), GSYNC_ERR_MISMATCH, "allreduce #9: ");
    CHECK(strstr(gsync_last_error(), "1000 x f32") && strstr(gsync_last_error(), "1024 x f32"));
    health_destroy(health);
}

TEST(the_watchdog_compares_calls_that_exchange_no_data) {
    run_ungrouped((struct ranks){.size = 6, .threads = true}, disagree);
}

static void stay_away(struct rank *self) {
    struct job *job;
    CHECK_OK(create_job(self, &job));
    struct health *health = create_health(job, WORLD_ID, 300, NULL);
    atomic_store(&health->started, 96), atomic_store(&health->finished, 96);
    if (self->rank != 11) atomic_store(&health->started, 97);
    meet_outside(self);
    if (self->rank != 11) {
        CHECK_ERROR(wait_in(health, barrier_call(97), 0), GSYNC_ERR_TIMEOUT,
                    "barrier #97: timed out after 0.3 s waiting for rank 11 (");
        CHECK(strstr(gsync_last_error(), "which is alive and last finished #96") &&
              gsync_last_error_rank() == 11);
    }
    meet_outside(self);
    health_destroy(health), job_release(job);
}

TEST(a_timeout_names_the_rank_that_did_not_call) { run_ungrouped((struct ranks){.size = 16}, stay_away); }

struct busy_rank {
    struct call_signature call;
    bool counts;
};

enum { TIMEOUT_MS = 700 };

/* Rank 1 makes progress in its call for two timeouts, and then hangs. Rank 0 waits in collective 5. If that
 * progress does not count, rank 1 goes on until rank 0 has timed out. */
static void wait_beside_progress(struct rank *self) {
    const struct busy_rank *busy = self->context;
    _Atomic int64_t *last_progress = self->shared;
    struct job *job;
    CHECK_OK(create_job(self, &job));
    struct health *health = create_health(job, WORLD_ID, TIMEOUT_MS, NULL);
    atomic_store(&health->started, self->rank == 1 ? busy->call.number : 0);
    meet_outside(self);
    int64_t end = clock_ns() + 2 * TIMEOUT_MS * NS_PER_MS;
    while (self->rank == 1 && health_error(health) == GSYNC_OK && (!busy->counts || clock_ns() < end)) {
        atomic_store(last_progress, clock_ns());
        watchdog_check(health, &busy->call, 0, &(struct watchdog){0});
        clock_sleep(NS_PER_MS);
    }
    if (self->rank == 0) {
        CHECK_ERROR(wait_in(health, barrier_call(5), 1), GSYNC_ERR_TIMEOUT, "barrier #5: timed out");
        CHECK(!busy->counts || clock_ns() - atomic_load(last_progress) >= TIMEOUT_MS * NS_PER_MS);
    }
    meet_outside(self);
    health_destroy(health), job_release(job);
}

static void run_beside(int size, struct busy_rank busy) {
    run_ungrouped((struct ranks){.size = size, .threads = true, .context = &busy}, wait_beside_progress);
}

TEST(a_timeout_runs_from_the_last_progress_of_any_rank_in_the_call) {
    run_beside(2, (struct busy_rank){barrier_call(5), .counts = true});
}

TEST(a_rank_that_is_busy_in_an_earlier_collective_is_waited_for) {
    run_beside(2, (struct busy_rank){barrier_call(4), .counts = true});
}

TEST(other_messages_do_not_put_off_a_timeout) {
    run_beside(2, (struct busy_rank){{.kind = CALL_SEND}, .counts = false});
}

TEST(progress_in_a_call_does_not_hide_a_rank_that_never_makes_it) {
    run_beside(3, (struct busy_rank){barrier_call(5), .counts = false});
}

struct local_error {
    int cause;
    gsync_status status;
    const char *words;
};

static void break_a_connection(struct rank *self) {
    const struct local_error *error = self->context;
    struct health *health = open_world(self);
    struct call_signature call = barrier_call(1);
    if (self->rank == 0)
        CHECK_ERROR(health_broken(health, &call, 1, error->cause), error->status, error->words);
    else CHECK_ERROR(wait_in(health, call, 0), error->status, error->words);
    CHECK(self->rank == 0 || gsync_last_error_rank() == (error->status == GSYNC_ERR_PEER));
    health_destroy(health);
}

TEST(a_local_error_on_a_connection_is_not_blamed_on_the_peer) {
    struct local_error errors[] = {{EFAULT, GSYNC_ERR_SYSTEM, "Bad address"},
                                   {ENOMEM, GSYNC_ERR_MEMORY, "rank 0 cannot use its connection"},
                                   {ENOBUFS, GSYNC_ERR_MEMORY, "rank 0 cannot use its connection"},
                                   {EBADF, GSYNC_ERR_SYSTEM, "Bad file descriptor"},
                                   {ECONNRESET, GSYNC_ERR_PEER, "lost its connection to rank 1"}};
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        run_ungrouped((struct ranks){.size = 2, .threads = true, .context = &errors[i]}, break_a_connection);
}

static void move_while_the_others_stay(struct rank *self) {
    struct health *health = open_world(self), *survivors;
    meet_outside(self);
    if (self->rank != 0) {
        job_abandon(health->job);
    } else {
        CHECK_ERROR(wait_in(health, barrier_call(1), NO_RANK), GSYNC_ERR_PEER, "went on in its former group");
        CHECK_ERROR(consensus_shrink(health, &survivors), GSYNC_ERR_PEER, "no majority");
    }
    health_destroy(health);
}

TEST(ranks_that_stay_in_their_old_job_count_against_one_that_has_moved) {
    run_ungrouped((struct ranks){.size = 3}, move_while_the_others_stay);
}

/* Stops this process for `ns`. */
static void freeze(int64_t ns) {
    pid_t parent = getpid(), waker = fork();
    if (waker == 0) kill(parent, SIGSTOP), clock_sleep(ns), kill(parent, SIGCONT), _exit(0);
    waitpid(waker, NULL, 0);
}

static void stop_one(struct rank *self) {
    struct health *health = open_world(self);
    meet_outside(self);
    if (self->rank == 1) freeze(2 * NS_PER_S);
    CHECK_ERROR(wait_in(health, barrier_call(1), NO_RANK), GSYNC_ERR_PEER,
                self->rank == 1 ? "gave it up" : "silent for 0.8 s");
    CHECK(gsync_last_error_rank() == 1 && (self->rank == 1 || !health_is_gone(health, 1)));
    health_destroy(health);
}

TEST(a_silent_rank_is_named_and_learns_that_it_was_expelled) {
    run_ungrouped((struct ranks){.size = 4, .config.silence_ms = 800}, stop_one);
}

static void stop_all(struct rank *self) {
    struct health *health = open_world(self);
    meet_outside(self);
    freeze(1600 * NS_PER_MS + self->rank * 50 * NS_PER_MS);
    clock_sleep(300 * NS_PER_MS);
    CHECK_OK(health_error(health));
    health_destroy(health);
}

TEST(a_job_that_is_stopped_and_resumed_as_a_whole_goes_on) {
    run_ungrouped((struct ranks){.size = 3, .config.silence_ms = 1000}, stop_all);
}

static void outlast_the_rest(struct rank *self) {
    struct health *health = open_world(self);
    if (self->rank == 3 || self->rank == 14) {
        for (int rank = 0; rank < self->size; rank++)
            while (rank != 3 && rank != 14 && !health_is_gone(health, rank)) clock_sleep(NS_PER_MS);
        clock_sleep(NS_PER_S / 2);
        CHECK_OK(health_error(health));
        barrier_of_some(self, 2);
        if (self->rank == 14) raise(SIGKILL);
        CHECK(wait_in(health, (struct call_signature){.kind = CALL_RECV}, 14) == GSYNC_ERR_PEER &&
              gsync_last_error_rank() == 14);
    }
    health_destroy(health);
}

TEST(the_overlay_is_repaired_when_every_neighbour_has_left) {
    run_ungrouped((struct ranks){.size = 24, .killed = 1 << 14}, outlast_the_rest);
}

/* Member 1 sends a heartbeat with a lease of a second, and closes its connection `unheard_ns` later. */
static enum peer_state state_after_close(bool leaving, int64_t unheard_ns) {
    struct job *job;
    int ends[2];
    assert_ok(
        job_allocate(&(struct bootstrap_config){.size = 2, .launch_size = 2, .silence_ns = NS_PER_S}, &job));
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    job->machine.leaving = leaving;
    machine_advance(&job->machine, NS_PER_S);
    control_add(job, 1, 0, &ends[0]);
    struct control_message heartbeat = {CONTROL_HEARTBEAT, .origin = 1,
                                        .heartbeat = {.echo = NS_PER_S, .lease_ns = NS_PER_S}};
    assert_int_equal(write(ends[1], &heartbeat, sizeof heartbeat), sizeof heartbeat);
    control_read(job, job->controls[0]);
    machine_advance(&job->machine, NS_PER_S + unheard_ns);
    close(ends[1]);
    control_read(job, job->controls[0]);
    enum peer_state state = job->machine.peers[1].state;
    job_release(job);
    return state;
}

TEST(a_member_that_is_leaving_takes_nobody_for_dead) {
    assert_int_equal(state_after_close(false, 0), PEER_DEAD);
    assert_int_equal(state_after_close(true, 0), PEER_ALIVE);
}

TEST(a_connection_that_closes_after_a_long_gap_proves_no_death) {
    assert_int_equal(state_after_close(false, 2 * NS_PER_S), PEER_SILENT);
}

TEST(final_messages_count_even_if_news_of_the_leaving_came_first) {
    struct job *job;
    struct health *health;
    int ends[2];
    assert_ok(job_allocate(&(struct bootstrap_config){.size = 2, .launch_size = 2}, &job));
    assert_ok(health_create(job, WORLD_ID, (int[]){0, 1}, 2, 60000, NULL, &health));
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    control_add(job, 1, 0, &ends[0]);
    machine_declare(&job->machine, 1, PEER_LEFT);
    struct control_message last = {CONTROL_LEFT, .origin = 1,       .to = TO_ALL,
                                   .number = 1,  .group = WORLD_ID, .value = 5};
    assert_int_equal(write(ends[1], &last, sizeof last), sizeof last);
    control_read(job, job->controls[0]);
    assert_error(watchdog_check(health, &(struct call_signature){.number = 6}, 1,
                                &(struct watchdog){.waited.spent = NS_PER_MS}),
                 GSYNC_ERR_PEER, "left the group after #5");
    health_destroy(health), job_release(job), close(ends[1]);
}

static void count_connections_by_member(struct rank *self) {
    struct health *health = open_world(self);
    pthread_mutex_lock(&health->job->lock);
    for (int member = 0; member < self->size; member++)
        CHECK(health->job->machine.peers[member].connections == (member != self->rank));
    CHECK(health->job->acceptor.dials == 0);
    pthread_mutex_unlock(&health->job->lock);
    meet_outside(self);
    health_destroy(health);
}

TEST(a_job_has_all_its_control_connections_once_it_has_formed_and_none_twice) {
    for (int size = 2; size <= 5; size++)
        run_ungrouped((struct ranks){.size = size}, count_connections_by_member);
}

static bool always(__attribute__((unused)) void *context) { return true; }

static void interrupt_one(struct rank *self) {
    struct health *health = open_world(self);
    if (self->rank == 0) gsync_set_interrupt_check(always, NULL);
    CHECK_ERROR(wait_in(health, barrier_call(1), NO_RANK), GSYNC_ERR_ABORTED, "barrier #1: interrupted");
    health_destroy(health);
}

TEST(an_interrupt_ends_the_wait_on_every_rank) {
    run_ungrouped((struct ranks){.size = 3, .threads = true}, interrupt_one);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(connections_reach_the_rank_and_channel_that_were_dialled),
        cmocka_unit_test(a_death_is_named_by_the_groups_that_hold_the_rank_and_no_others),
        cmocka_unit_test(the_first_failure_sticks_and_reaches_siblings_created_later),
        cmocka_unit_test(a_call_that_the_failing_rank_had_finished_gets_time_to_end),
        cmocka_unit_test(leaving_fails_only_calls_that_the_rank_did_not_make),
        cmocka_unit_test(a_rank_found_gone_is_blamed_only_by_those_who_wait_for_it),
        cmocka_unit_test(a_sender_that_has_left_gets_time_to_resend_its_data),
        cmocka_unit_test(a_rank_that_leaves_is_not_taken_for_dead_by_one_that_is_slow_to_listen),
        cmocka_unit_test(a_receive_fails_when_no_sender_is_left),
        cmocka_unit_test(the_watchdog_compares_calls_that_exchange_no_data),
        cmocka_unit_test(a_timeout_names_the_rank_that_did_not_call),
        cmocka_unit_test(a_timeout_runs_from_the_last_progress_of_any_rank_in_the_call),
        cmocka_unit_test(a_rank_that_is_busy_in_an_earlier_collective_is_waited_for),
        cmocka_unit_test(other_messages_do_not_put_off_a_timeout),
        cmocka_unit_test(progress_in_a_call_does_not_hide_a_rank_that_never_makes_it),
        cmocka_unit_test(a_local_error_on_a_connection_is_not_blamed_on_the_peer),
        cmocka_unit_test(ranks_that_stay_in_their_old_job_count_against_one_that_has_moved),
        cmocka_unit_test(a_silent_rank_is_named_and_learns_that_it_was_expelled),
        cmocka_unit_test(a_job_that_is_stopped_and_resumed_as_a_whole_goes_on),
        cmocka_unit_test(the_overlay_is_repaired_when_every_neighbour_has_left),
        cmocka_unit_test(a_member_that_is_leaving_takes_nobody_for_dead),
        cmocka_unit_test(a_connection_that_closes_after_a_long_gap_proves_no_death),
        cmocka_unit_test(final_messages_count_even_if_news_of_the_leaving_came_first),
        cmocka_unit_test(a_job_has_all_its_control_connections_once_it_has_formed_and_none_twice),
        cmocka_unit_test(an_interrupt_ends_the_wait_on_every_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
