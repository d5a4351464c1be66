/* The rendezvous of ranks on one host, at an address, and its error messages. */
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

#include "membership/state.h"
#include "os/fd.h"
#include "support/jobs.h"
#include "support/sockets.h"

static void come_in_reverse(struct rank *self) {
    clock_sleep((self->size - self->rank) * 40 * NS_PER_MS);
    sum_ranks(&self->config);
}

TEST(the_rendezvous_works_with_rank_0_last) { run_ungrouped((struct ranks){.size = 4}, come_in_reverse); }

static void listen_on_loopback(struct rank *self) {
    struct address_list listeners = own_listeners();
    CHECK(listeners.count == 1 && address_is_loopback(&listeners.at[0]) &&
          listeners.at[0].port != self->config.master_port);
}

TEST(one_host_listens_only_on_loopback_and_frees_the_master_port) {
    run_ranks((struct ranks){.size = 3, .config.master_addr = "LocalHost"}, listen_on_loopback);
    int six = socket_listen(&(struct address){FAMILY_IPV6, .bytes[15] = 1});
    if (six < 0) skip();
    fd_close(&six);
    run_ranks((struct ranks){.size = 3, .config.master_addr = "[::1]"}, listen_on_loopback);
}

static void form_again_and_again(struct rank *self) {
    int descriptors = count_entries("/proc/self/fd");
    gsync_group *first;
    CHECK_OK(gsync_group_create(&self->config, &first));
    for (int i = 0; i < 30; i++) sum_ranks(&self->config);
    CHECK_OK(gsync_barrier(first));
    gsync_group_destroy(first);
    CHECK(count_entries("/proc/self/fd") == descriptors);
    while (count_entries("/proc/self/task") > 1) clock_sleep(NS_PER_MS); /* a joined thread lingers there */
}

TEST(the_port_serves_again_at_once_and_nothing_leaks) {
    run_ungrouped((struct ranks){.size = 3}, form_again_and_again);
}

static void miss_some(struct rank *self) {
    if (self->rank == 2 || self->rank >= 4) return;
    self->config.timeout_ms = self->rank == *(int *)self->context ? 700 : 60000;
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_TIMEOUT,
                   "timed out after 0.7 s waiting for ranks 2, 4-6 to come");
    CHECK(gsync_last_error_rank() == 2);
}

TEST(ranks_that_never_come_are_named_on_all_at_the_first_timeout) {
    run_ungrouped((struct ranks){.size = 7, .context = &(int){0}}, miss_some);
    run_ungrouped((struct ranks){.size = 7, .context = &(int){3}}, miss_some);
}

static void miss_rank_0(struct rank *self) {
    if (self->rank) CHECK_NO_GROUP(&self->config, GSYNC_ERR_TIMEOUT, "waiting for rank 0: 127.0.0.1:");
}

TEST(an_absent_rank_0_is_named_with_its_address) {
    run_ungrouped((struct ranks){.size = 2, .config.timeout_ms = 100}, miss_rank_0);
}

static void claim_twice(struct rank *self) {
    int twice = *(int *)self->context;
    char words[64];
    if (self->rank == 3) self->config.rank = twice, clock_sleep(100 * NS_PER_MS);
    snprintf(words, sizeof words, "two processes claim rank %d: ", twice);
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_MISMATCH, words);
}

TEST(a_rank_claimed_twice_is_named_on_all) {
    run_ungrouped((struct ranks){.size = 4, .context = &(int){1}}, claim_twice);
    run_ungrouped((struct ranks){.size = 4, .context = &(int){0}}, claim_twice);
}

static void differ_in_size(struct rank *self) {
    if (self->rank == 2) self->config.world_size = 5;
    if (self->rank == 1) clock_sleep(100 * NS_PER_MS);
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_MISMATCH, "has world size 5, but rank 0 has 3");
}

static void differ_in_setting(struct rank *self) {
    if (self->rank == 1) self->config.transport = GSYNC_TRANSPORT_TCP;
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_MISMATCH, "has GRADSYNC_TRANSPORT=tcp, but rank 0 has auto");
    CHECK(gsync_last_error_rank() == 1);
}

static void differ_in_version(struct rank *self) {
    struct bootstrap_config bootstrap;
    struct job *job;
    CHECK_OK(bootstrap_read(&self->config, &bootstrap));
    if (self->rank == 1) bootstrap.version = 0x090807;
    CHECK_ERROR(job_form(&bootstrap, NULL, NULL, &job), GSYNC_ERR_MISMATCH,
                "rank 1 runs gradsync version 9.8.7, but rank 0 runs");
}

TEST(sizes_settings_and_versions_that_differ_are_shown_on_all) {
    run_ungrouped((struct ranks){.size = 3}, differ_in_size);
    run_ungrouped((struct ranks){.size = 3}, differ_in_setting);
    run_ungrouped((struct ranks){.size = 3}, differ_in_version);
}

static bool die_later(void *context) {
    if (clock_ns() > *(int64_t *)context) raise(SIGKILL);
    return false;
}

static void die_while_waiting(struct rank *self) {
    int victim = *(int *)self->context;
    int64_t when = clock_ns() + 500 * NS_PER_MS;
    if (self->rank == victim) gsync_set_interrupt_check(die_later, &when);
    if (self->rank == 3) return;
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_PEER, victim ? "was lost while it waited" : "rank 0 was lost");
    CHECK(gsync_last_error_rank() == victim);
}

TEST(a_death_before_all_have_come_is_named) {
    run_ungrouped((struct ranks){.size = 4, .killed = 1, .context = &(int){0}}, die_while_waiting);
    run_ungrouped((struct ranks){.size = 4, .killed = 4, .context = &(int){2}}, die_while_waiting);
}

static bool give_up_later(void *context) { return clock_ns() > *(int64_t *)context; }

static void interrupt_waiting(struct rank *self) {
    int64_t when = clock_ns() + 50 * NS_PER_MS;
    int descriptors = count_entries("/proc/self/fd");
    gsync_set_interrupt_check(give_up_later, &when);
    self->config.master_port = free_port();
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_ABORTED, "interrupted");
    CHECK(count_entries("/proc/self/fd") == descriptors);
}

TEST(an_interrupt_ends_the_wait_for_others) { run_ungrouped((struct ranks){.size = 2}, interrupt_waiting); }

static void find_port_taken(struct rank *self) {
    if (self->rank == 0)
        CHECK_NO_GROUP(&self->config, GSYNC_ERR_SYSTEM, "already in use: choose another MASTER_PORT");
    if (self->rank == 1) CHECK_NO_GROUP(&self->config, GSYNC_ERR_MISMATCH, "another program listens there");
    if (self->rank != 2) return;
    int listener = *(int *)self->context;
    for (int i = 0; i < 2; i++) {
        CHECK(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 30000) == 1);
        CHECK(write(accept(listener, NULL, NULL), "SSH-2.0\r\n", 9) == 9);
    }
}

TEST(a_port_that_another_program_holds_is_reported) {
    struct address address = loopback(free_port());
    int tracked = socket_listen(&address), inherited = dup(tracked);
    run_ungrouped((struct ranks){.size = 3, .config.master_port = address.port, .context = &inherited},
                  find_port_taken);
    fd_close(&tracked);
    close(inherited);
}

static void use_port_range(struct rank *self) {
    int first = *(int *)self->context;
    char range[32];
    snprintf(range, sizeof range, " '%d - %d'\r", first, first + 20);
    setenv("GRADSYNC_LISTEN_PORTS", range, 1);
    CHECK_OK(gsync_group_create(&self->config, &self->group));
    int port = own_listeners().at[0].port;
    CHECK(port >= first && port <= first + 20);
    snprintf(range, sizeof range, "%d", port);
    setenv("GRADSYNC_LISTEN_PORTS", range, 1);
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_SYSTEM, "every port is taken");
}

TEST(ranks_listen_within_the_range_that_is_set) {
    run_ungrouped((struct ranks){.size = 4, .context = &(int){free_port()}}, use_port_range);
}

static void run_out_of_descriptors(struct rank *self) {
    rlim_t limit = (rlim_t)count_entries("/proc/self/fd") + 4;
    if (self->rank == 0) CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}) == 0);
    if (self->rank == 0) CHECK_NO_GROUP(&self->config, GSYNC_ERR_SYSTEM, "ulimit -n");
    self->config.timeout_ms = 500;
    if (self->rank > 0) CHECK(gsync_group_create(&self->config, &self->group) != GSYNC_OK);
}

TEST(too_few_descriptors_are_reported_with_the_cure) {
    run_ungrouped((struct ranks){.size = 8}, run_out_of_descriptors);
}

static void run_out_while_connecting(struct rank *self) {
    rlim_t limit = (rlim_t)count_entries("/proc/self/fd") + 5;
    if (self->rank == 3) CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}) == 0);
    CHECK_NO_GROUP(&self->config, GSYNC_ERR_SYSTEM, "ulimit -n");
}

TEST(too_few_descriptors_for_the_overlay_are_reported_on_all) {
    run_ungrouped((struct ranks){.size = 8}, run_out_while_connecting);
}

static void count_connections(struct rank *self) {
    struct health *health = open_world(self);
    meet_outside(self);
    pthread_mutex_lock(&health->job->lock);
    CHECK(health->job->control_count >= 6 && health->job->control_count <= 12);
    pthread_mutex_unlock(&health->job->lock);
    meet_outside(self);
    health_destroy(health);
}

TEST(control_connections_grow_with_the_logarithm_of_the_size) {
    run_ungrouped((struct ranks){.size = 64}, count_connections);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_rendezvous_works_with_rank_0_last),
        cmocka_unit_test(one_host_listens_only_on_loopback_and_frees_the_master_port),
        cmocka_unit_test(the_port_serves_again_at_once_and_nothing_leaks),
        cmocka_unit_test(ranks_that_never_come_are_named_on_all_at_the_first_timeout),
        cmocka_unit_test(an_absent_rank_0_is_named_with_its_address),
        cmocka_unit_test(a_rank_claimed_twice_is_named_on_all),
        cmocka_unit_test(sizes_settings_and_versions_that_differ_are_shown_on_all),
        cmocka_unit_test(a_death_before_all_have_come_is_named),
        cmocka_unit_test(an_interrupt_ends_the_wait_for_others),
        cmocka_unit_test(a_port_that_another_program_holds_is_reported),
        cmocka_unit_test(ranks_listen_within_the_range_that_is_set),
        cmocka_unit_test(too_few_descriptors_are_reported_with_the_cure),
        cmocka_unit_test(too_few_descriptors_for_the_overlay_are_reported_on_all),
        cmocka_unit_test(control_connections_grow_with_the_logarithm_of_the_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
