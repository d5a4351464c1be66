/* The properties that every run must have:
 *
 *   1. At most one side goes on: of any two groups that open, one descends from the other.
 *   2. A majority whose own links stayed good goes on, and none of it is given up by another of it.
 *   3. Nobody is lost in an outage of less than 90% of the silence limit.
 *   4. All who go on are in one group, which holds them all and nobody else.
 *   5. That is so within a bounded time after the last fault, and a single fault is named on time.
 *   6. A rank is then left with O(log n) connections. */
#include <inttypes.h>

#include "world.h"

void check_verdict(struct world *world, const struct node *node, int member) {
    static const char *const WORDS[PEER_STATES] = {
        "expelled", "leaving", "dead", "resigning", "silent", "unreachable", "staying in its old job"};
    const struct simulated_job *job = &world->jobs[node->job];
    const struct node *subject = job->nodes[member];
    enum peer_state state = node->machine.peers[member].state;
    int judge = node->process->id, judged = subject->process->id;
    world_trace(world, "process %d, in job %d: process %d is %s", judge, node->job, judged, WORDS[state]);
    if (subject->closed || subject->machine.leaving || !job->formed) return;
    uint64_t protected = world->schedule.must_go_on;
    if (state == PEER_DEAD) world_violation(world, "process %d takes process %d for dead", judge, judged);
    if (world->schedule.nobody_lost) world_violation(world, "process %d is lost in a short outage", judged);
    if (protected & bit(judge) && protected & bit(judged))
        world_violation(world, "process %d of the majority is expelled", judged);
}

static bool descends(const struct view *view, const struct view *ancestor) {
    while (view && view != ancestor) view = view->parent;
    return view == ancestor;
}

void check_entry(struct world *world, struct view *view, const struct process *process) {
    view->entered |= bit(process->id);
    if (view->parent)
        world_trace(world, "process %d enters the group %#" PRIx64, process->id, view->processes);
    if (view->entered != view->processes || descends(world->newest, view)) return;
    world_trace(world, "the group %#" PRIx64 " of job %d opens", view->processes, view->job);
    if (!descends(view, world->newest))
        world_violation(world, "two sides go on: %#" PRIx64 " and %#" PRIx64, world->newest->processes,
                        view->processes);
    if (world->newest) ++*(world->newest->job == view->job ? &world->result.shrinks : &world->result.moves);
    world->newest = view;
}

void check_exit(struct world *world, const struct process *process) {
    if (world->schedule.must_go_on & bit(process->id))
        world_violation(world, "process %d of the majority cannot go on", process->id);
}

void check_named(struct world *world, void *unused) {
    (void)unused;
    for (const struct process *process = world->processes; process < world->processes + PROCESSES_MAX;
         process++)
        if (process->phase == PHASE_WORKING && !process->group->view->parent &&
            process->paused_until <= world->now)
            world_violation(world, "process %d has not noticed the fault in time", process->id);
}

bool check_settled(struct world *world, bool overdue) {
    uint64_t running = 0, working = 0;
    for (const struct process *process = world->processes; process < world->processes + PROCESSES_MAX;
         process++) {
        if (is_running(process)) running |= bit(process->id);
        if (process->phase == PHASE_WORKING && process->group->view == world->newest && !process->candidate)
            working |= bit(process->id);
    }
    bool agreed =
        running == world->newest->processes && working == running && network_connects(world, running);
    bool settled = !running || agreed;
    if (overdue && !settled)
        world_violation(
            world, "no end in bounded time: %#" PRIx64 " run, and %#" PRIx64 " work in the group %#" PRIx64,
            running, working, world->newest->processes);
    return settled;
}

void check_connections(struct world *world) {
    for (const struct process *process = world->processes; process < world->processes + PROCESSES_MAX;
         process++) {
        if (process->phase != PHASE_WORKING) continue;
        const struct machine *machine = &process->group->node->machine;
        int count = 0, logarithm = 32 - __builtin_clz((unsigned)machine->size);
        for (const struct machine_connection *to = machine->connections; to; to = to->next)
            count += machine->peers[to->member].state == PEER_ALIVE;
        if (count > 4 * logarithm)
            world_violation(world, "process %d keeps %d connections", process->id, count);
    }
}
