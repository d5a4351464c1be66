/* A rank of the campaign:  campaign_rank BOARD
 * It makes checked calls until one fails or there have been enough, and then tries to go on with the
 * survivors. It is a program of its own so that mpirun can start it. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "bootstrap/launcher.h"
#include "campaign/script.h"
#include "support/calls.h"
#include "support/holdings.h"

enum { CALLS_BETWEEN_VOTES = 3, ROUNDS_AFTER_SHRINKING = 2, MESSAGE_COUNT = 3000 };

static struct board *board;
static struct report *report;

/* Replaces the one in support/, since mpirun hides how a rank ended. */
void rank_failed(const char *file, int line, const char *what, const char *detail) {
    if (report)
        snprintf(report->violation, sizeof report->violation, "%s:%d: %s (%s)", file, line, what, detail);
    _exit(1);
}

static void take_place(const char *path, gsync_group_config *config) {
    struct launcher_info launch;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    CHECK(board != MAP_FAILED && launcher_read(&launch) == GSYNC_OK);
    report = &board->reports[launch.rank];
    report->pid = getpid();
    char space[64];
    snprintf(space, sizeof space, "/proc/%d/ns/net", board->keepers[board->script.host_of[launch.rank]]);
    CHECK(setns(open(space, O_RDONLY), CLONE_NEWNET) == 0);
    *config = board->script.config;
}

static gsync_status pass_message(gsync_group *group, uint64_t seed) {
    static uint64_t sent[MESSAGE_COUNT], received[MESSAGE_COUNT];
    int rank = gsync_rank(group), size = gsync_world_size(group), before = (rank + size - 1) % size;
    size_t count = random_below(&seed, MESSAGE_COUNT);
    for (size_t i = 0; i < count; i++) sent[i] = seed + i * size + rank;
    gsync_request *request;
    TRY(gsync_isend(group, sent, count, GSYNC_U64, (rank + 1) % size, 0, &request));
    gsync_status status = gsync_recv(group, received, count, GSYNC_U64, before, 0, NULL);
    for (size_t i = 0; status == GSYNC_OK && i < count; i++) CHECK(received[i] == seed + i * size + before);
    gsync_status sending = gsync_request_wait(request);
    return status == GSYNC_OK ? sending : status;
}

static gsync_status make_round(gsync_group *group, struct calls *calls, int32_t *enough) {
    for (int i = 0; i < CALLS_BETWEEN_VOTES; i++, report->calls++) TRY(random_call(group, calls));
    TRY(pass_message(group, calls->seed));
    return gsync_allreduce(group, enough, enough, 1, GSYNC_I32, GSYNC_MAX);
}

/* With 0 `rounds`, until there have been enough. */
static gsync_status make_calls(gsync_group *group, int rounds) {
    const struct script *script = &board->script;
    int hosts[RANKS_MOST];
    for (int rank = 0; rank < gsync_world_size(group); rank++)
        hosts[rank] = script->host_of[gsync_launch_rank(group, rank)];
    struct calls calls = {script->seed, script->largest_count,
                          script->config.algorithm == GSYNC_ALGORITHM_RING, hosts};
    for (int32_t enough = 0; !enough;) {
        enough = rounds ? --rounds == 0 : board->enough;
        TRY(make_round(group, &calls, &enough));
    }
    return GSYNC_OK;
}

static void go_on_with_survivors(gsync_group *failed) {
    gsync_group *survivors = NULL;
    if (gsync_group_shrink(failed, &survivors) == GSYNC_OK &&
        make_calls(survivors, ROUNDS_AFTER_SHRINKING) == GSYNC_OK)
        report->survivors = gsync_world_size(survivors);
    else snprintf(report->later_error, TEXT_MAX, "%s", gsync_last_error());
    gsync_group_destroy(survivors);
}

static void take_part(const gsync_group_config *config) {
    gsync_group *group = NULL;
    report->stage = STAGE_READY;
    gsync_status status = gsync_group_create(config, &group);
    report->formed = status == GSYNC_OK;
    report->stage = STAGE_FORMED;
    if (group) status = make_calls(group, 0);
    report->failed_at = clock_ns();
    report->blamed = gsync_last_error_rank();
    snprintf(report->error, TEXT_MAX, "%s", status == GSYNC_OK ? "" : gsync_last_error());
    report->status = status;
    if (group && status != GSYNC_OK) go_on_with_survivors(group);
    gsync_group_destroy(group);
}

int main(int argc, char **argv) {
    gsync_group_config config;
    CHECK(argc == 2);
    take_place(argv[1], &config);
    struct holdings before = holdings_now();
    take_part(&config);
    if (!uses_mpi(&board->script)) CHECK(holdings_return_to(before));
    report->stage = STAGE_DONE;
    /* The first rank to exit may make mpirun end the others. */
    while (!board->dismissed) clock_sleep(2 * NS_PER_MS);
    return 0;
}
