/* The simulated processes. Each drives its state machines as job_thread.c does, and above them behaves as a
 * trainer that uses group/recovery.c: it shrinks its group whenever that fails, exits if it cannot, and moves
 * to a new job when ranks join. Collectives are not simulated, only their outcomes. */
#include <inttypes.h>

#include "world.h"

enum { WORLD_ID = 1 };

static const int64_t LONGEST_WAKE_NS = 2 * NS_PER_MS;

static void take_turn(struct world *world, void *subject);
static void act(struct world *world, void *subject);

static void wake_at(struct node *node, int64_t at) {
    if (at >= node->wake_at) return;
    node->wake_at = at;
    world_post(node->world, at, take_turn, node, node->process);
}

/* The thread runs a moment after its input has come, so that a turn may handle several inputs. */
void ranks_wake(struct node *node) {
    struct world *world = node->world;
    machine_advance(&node->machine, world->now);
    if (node->wake_at > world->now + LONGEST_WAKE_NS)
        wake_at(node, world->now + world_between(world, 1, LONGEST_WAKE_NS));
}

static void act_after(struct world *world, struct process *process, int64_t longest_ns) {
    process->acts_at = world->now + world_between(world, 1, longest_ns);
    world_post(world, process->acts_at, act, process, process);
}

static struct view *find_view(struct world *world, int job, uint64_t id) {
    for (struct view *view = world->views; view < world->views + world->view_count; view++)
        if (view->job == job && view->id == id) return view;
    return NULL;
}

static void on_verdict(void *driver, int member) {
    const struct node *node = driver;
    check_verdict(node->world, node, member);
}

static void on_message(void *driver, const struct control_message *message, const char *text) {
    const struct node *node = driver;
    (void)text;
    struct view *view =
        message->kind == CONTROL_FAILED ? find_view(node->world, node->job, message->group) : NULL;
    if (view) view->failed_at |= bit(node->process->id);
}

static const struct machine_outputs OUTPUTS = {network_send, network_dial, network_close, on_verdict,
                                               on_message};

static struct group *create_group(struct node *node, uint64_t id, const int *members, int size,
                                  const struct view *parent) {
    struct world *world = node->world;
    struct group *group = world_allocate(world, sizeof *group);
    uint64_t processes = 0;
    for (int member = 0; member < PROCESSES_MAX; member++) group->ranks[member] = NO_RANK;
    for (int rank = 0; rank < size; rank++) {
        group->members[rank] = members[rank];
        group->ranks[members[rank]] = rank;
        processes |= bit(world->jobs[node->job].nodes[members[rank]]->process->id);
    }
    group->base = (struct machine_group){.id = id,
                                         .rank = group->ranks[node->machine.self],
                                         .size = size,
                                         .members = group->members,
                                         .ranks = group->ranks,
                                         .records = group->records,
                                         .shrink.votes = group->votes};
    group->node = node;
    group->view = find_view(world, node->job, id);
    if (!group->view) {
        if (world->view_count == VIEWS_MAX)
            world_violation(world, "the shrinks do not end"), world->view_count--;
        group->view = &world->views[world->view_count++];
        *group->view = (struct view){parent, id, processes, .job = node->job};
    }
    if (group->view->processes != processes) world_violation(world, "ranks disagree on who is in a group");
    machine_add_group(&node->machine, &group->base);
    return group;
}

static void destroy_group(struct group *group) {
    ranks_wake(group->node);
    machine_leave_group(&group->node->machine, &group->base, 0);
    machine_remove_group(&group->node->machine, &group->base);
    network_flush(group->node);
}

static void leave_job(struct group **group) {
    if (!*group) return;
    struct node *node = (*group)->node;
    destroy_group(*group);
    machine_leave(&node->machine, PEER_LEFT);
    node->left_at = node->machine.clock;
    *group = NULL;
}

/* Starts the machines of a new job, and gives each process its group there as a candidate. */
static void create_job(struct world *world, const int *ids, int size) {
    struct simulated_job *job = &world->jobs[world->job_count];
    int members[PROCESSES_MAX];
    int64_t silence_ns = world->schedule.silence_ns;
    job->size = size;
    for (int member = 0; member < size; member++) {
        struct node *node = job->nodes[member] = world_allocate(world, sizeof *node);
        *node = (struct node){.world = world,
                              .process = &world->processes[ids[member]],
                              .job = world->job_count,
                              .wake_at = NEVER,
                              .left_at = NEVER};
        if (!machine_init(&node->machine, member, size, silence_ns, &OUTPUTS, node))
            world_violation(world, "out of memory");
        for (int other = 0; other < size; other++)
            node->machine.peers[other].local = world->processes[ids[other]].host == node->process->host;
        machine_start(&node->machine, min_ns(NS_PER_S, silence_ns / HEARTBEATS_PER_LIMIT), world->now);
        ranks_wake(node);
        members[member] = member;
    }
    world->job_count++;
    for (int member = 0; member < size; member++)
        job->nodes[member]->process->candidate =
            create_group(job->nodes[member], WORLD_ID, members, size, world->newest);
}

static void enter(struct world *world, struct process *process, struct group *group) {
    process->group = group;
    process->phase = PHASE_WORKING;
    ranks_wake(group->node);
    check_entry(world, group->view, process);
}

static void enter_candidate(struct world *world, struct process *process) {
    leave_job(&process->group);
    enter(world, process, process->candidate);
    process->candidate = NULL;
}

static void end_process(struct world *world, struct process *process, bool killed) {
    world_trace(world, "process %d %s", process->id, killed ? "dies" : "exits");
    process->phase = PHASE_ENDED;
    if (!killed) {
        leave_job(&process->group);
        leave_job(&process->candidate);
        return;
    }
    process->paused_until = 0;
    for (int job = 0; job < world->job_count; job++)
        for (int member = 0; member < world->jobs[job].size; member++)
            if (world->jobs[job].nodes[member]->process == process)
                network_close_all(world->jobs[job].nodes[member]);
}

static bool has_failed(const struct group *group) {
    const struct machine *machine = &group->node->machine;
    for (int rank = 0; rank < group->base.size; rank++)
        if (machine_is_absent(machine, &group->base, rank)) return true;
    return machine->expelled || group->view->failed_at & bit(group->node->process->id);
}

static void report_failure(struct group *group) {
    ranks_wake(group->node);
    group->view->failed_at |= bit(group->node->process->id);
    machine_flood(&group->node->machine,
                  (struct control_message){CONTROL_FAILED, .group = group->base.id, .value = GSYNC_ERR_PEER},
                  NULL);
}

static void abandon(struct process *process) {
    ranks_wake(process->candidate->node);
    machine_leave(&process->candidate->node->machine, PEER_STAYED);
    leave_job(&process->candidate);
}

static void finish_shrink(struct world *world, struct process *process) {
    struct group *failed = process->group;
    enum shrink_state state = failed->base.shrink.state;
    int members[PROCESSES_MAX];
    if (state != SHRINK_MOVED && process->candidate) abandon(process);
    if (state == SHRINK_MOVED) {
        if (process->candidate) enter_candidate(world, process);
        else world_violation(world, "process %d is told to move to a job that it lacks", process->id);
    } else if (state == SHRINK_DECIDED) {
        int size = machine_survivors(&failed->base, members);
        uint64_t id = failed->records[failed->base.rank].decision;
        enter(world, process, create_group(failed->node, id, members, size, failed->view));
        destroy_group(failed);
    } else {
        world_trace(world, "process %d cannot go on: %s", process->id,
                    state == SHRINK_NO_QUORUM ? "it has no quorum" : "it was left out");
        check_exit(world, process);
        ranks_wake(failed->node);
        machine_leave_group(&failed->node->machine, &failed->base, 0);
        process->phase = PHASE_ENDING;
        act_after(world, process, world->schedule.think_ns);
    }
}

/* A rank that joins is admitted only by a barrier on the new group, which may succeed once that has opened.
 */
static void finish_joining(struct world *world, struct process *process) {
    const struct view *view = process->group->view;
    if (view->entered == view->processes && world_chance(world, 0.8)) process->phase = PHASE_WORKING;
    else if (has_failed(process->group)) end_process(world, process, false);
}

static void observe(struct world *world, struct process *process) {
    if (process->phase == PHASE_JOINING && process->group) finish_joining(world, process);
    if (process->phase == PHASE_WORKING && has_failed(process->group)) {
        process->phase = PHASE_FAILED;
        act_after(world, process, world->schedule.think_ns);
    }
    if (process->phase == PHASE_SHRINKING && process->group->base.shrink.state != SHRINK_VOTING)
        finish_shrink(world, process);
}

static void take_turn(struct world *world, void *subject) {
    struct node *node = subject;
    if (node->closed || world->now < node->wake_at) return;
    node->wake_at = NEVER;
    machine_advance(&node->machine, world->now);
    int64_t wait_ns = machine_tick(&node->machine);
    network_flush(node);
    int64_t lingers_ns =
        node->left_at == NEVER ? NEVER : node->left_at + machine_linger(&node->machine) - node->machine.clock;
    if (lingers_ns <= 0) network_close_all(node);
    else wake_at(node, world->now + min_ns(wait_ns + 1, lingers_ns));
    observe(world, node->process);
}

/* The survivors' allreduce in the old group succeeds on each rank at a time of its own, or never. */
static void commit_move(struct world *world, struct process *process) {
    if (!network_connects(world, process->group->view->processes)) {
        act_after(world, process, world->schedule.silence_ns / 4);
        return;
    }
    ranks_wake(process->group->node);
    machine_move(&process->group->node->machine, &process->group->base);
    enter_candidate(world, process);
}

static void act(struct world *world, void *subject) {
    struct process *process = subject;
    if (world->now < process->acts_at) return;
    process->acts_at = NEVER;
    if (process->phase == PHASE_ENDING) {
        end_process(world, process, world_chance(world, 0.5));
    } else if (process->phase == PHASE_FAILED) {
        world_trace(world, "process %d shrinks its group", process->id);
        process->phase = PHASE_SHRINKING;
        ranks_wake(process->group->node);
        machine_shrink(&process->group->node->machine, &process->group->base, NEVER);
    } else if (process->phase == PHASE_WORKING && process->candidate) {
        commit_move(world, process);
    }
}

static bool is_ready(const struct world *world, const struct process *process) {
    return (process->phase == PHASE_WORKING || process->phase == PHASE_JOINING) &&
           process->paused_until <= world->now;
}

static void drop_candidate(struct world *world, void *subject) {
    struct process *process = subject;
    if (process->phase == PHASE_JOINING) end_process(world, process, false);
    else if (is_running(process)) leave_job(&process->candidate);
}

/* The rendezvous succeeds if nothing has gone wrong by its end. */
static void finish_forming(struct world *world, void *subject) {
    struct simulated_job *job = subject;
    job->formed = network_connects(world, find_view(world, job->nodes[0]->job, WORLD_ID)->processes);
    for (int member = 0; member < job->size; member++) {
        const struct node *node = job->nodes[member];
        const struct group *candidate = node->process->candidate;
        job->formed &=
            is_ready(world, node->process) && candidate && !has_failed(candidate) && node->machine.connected;
    }
    world_trace(world, "job %d %s", job->nodes[0]->job, job->formed ? "has formed" : "did not form");
    for (int member = 0; member < job->size; member++) {
        struct process *process = job->nodes[member]->process;
        if (!job->formed) {
            world_post(world, world->now, drop_candidate, process, process);
        } else if (process->phase == PHASE_JOINING) {
            enter_candidate(world, process);
            process->phase = PHASE_JOINING;
        } else {
            act_after(world, process, schedule_commit_ns(&world->schedule));
        }
    }
}

/* The survivors keep their order, and those that join come anywhere among them. */
static void start_admission(struct world *world, uint64_t joining) {
    const struct view *view = world->newest;
    if (world->job_count == JOBS_MAX || !network_connects(world, view->processes | joining)) return;
    const struct simulated_job *old = &world->jobs[view->job];
    int ids[PROCESSES_MAX] = {0}, size = 0;
    for (int member = 0; member < old->size; member++) {
        const struct process *process = old->nodes[member]->process;
        if (!(view->processes & bit(process->id))) continue;
        if (!is_ready(world, process) || process->phase != PHASE_WORKING || process->candidate ||
            process->group->view != view)
            return;
        ids[size++] = process->id;
    }
    for (int id = 0; id < world->schedule.processes; id++) {
        if (!(joining & bit(id))) continue;
        int place = (int)world_between(world, 0, size);
        for (int i = size++; i > place; i--) ids[i] = ids[i - 1];
        ids[place] = id;
        world->processes[id].phase = PHASE_JOINING;
    }
    world_trace(world, "job %d begins to form, with processes %#" PRIx64, world->job_count,
                view->processes | joining);
    create_job(world, ids, size);
    world_post(world, world->now + schedule_forming_ns(&world->schedule), finish_forming,
               &world->jobs[world->job_count - 1], NULL);
}

void ranks_apply_fault(struct world *world, void *subject) {
    const struct fault *fault = subject;
    if (fault->kind == FAULT_JOIN) start_admission(world, fault->from);
    for (struct process *process = world->processes; process < world->processes + PROCESSES_MAX; process++) {
        if (!(fault->from & bit(process->id)) || !is_running(process)) continue;
        bool acts = process->paused_until <= world->now;
        if (fault->kind == FAULT_PAUSE && fault->end > process->paused_until)
            process->paused_until = fault->end;
        if (fault->kind == FAULT_KILL) end_process(world, process, true);
        if (fault->kind == FAULT_LEAVE && acts) end_process(world, process, false);
        if (fault->kind == FAULT_ABORT && acts && process->phase == PHASE_WORKING)
            report_failure(process->group);
    }
}

void ranks_start(struct world *world) {
    int ids[PROCESSES_MAX];
    for (int id = 0; id < PROCESSES_MAX; id++)
        world->processes[id] = (struct process){ids[id] = id, world->schedule.host_of[id], .acts_at = NEVER};
    create_job(world, ids, world->schedule.size);
    world->jobs[0].formed = true;
    for (int id = 0; id < world->schedule.size; id++) enter_candidate(world, &world->processes[id]);
}
