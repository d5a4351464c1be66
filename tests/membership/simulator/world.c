/* Simulated time: the event queue and the main loop. */
#include "world.h"

#include <stdlib.h>

#include "base/array.h"
#include "support/test.h"

enum { BLOCK_BYTES = 64 << 10 };

struct block {
    struct block *next;
    size_t used;
    char bytes[BLOCK_BYTES];
};

static void require_memory(bool obtained) {
    if (obtained) return;
    fputs("the simulator is out of memory\n", stderr);
    exit(1);
}

void *world_allocate(struct world *world, size_t bytes) {
    bytes = (bytes + 15) & ~(size_t)15;
    if (!world->blocks || world->blocks->used + bytes > BLOCK_BYTES) {
        struct block *block = malloc(sizeof *block);
        require_memory(block);
        block->next = world->blocks;
        block->used = 0;
        world->blocks = block;
    }
    world->blocks->used += bytes;
    return memset(world->blocks->bytes + world->blocks->used - bytes, 0, bytes);
}

static bool is_earlier(const struct event *a, const struct event *b) {
    return a->at != b->at ? a->at < b->at : a->order < b->order;
}

static void push(struct world *world, struct event event) {
    require_memory(ARRAY_RESERVE(world->events, world->event_capacity, world->event_count + 1));
    size_t place = world->event_count++;
    for (; place > 0 && is_earlier(&event, &world->events[(place - 1) / 2]); place = (place - 1) / 2)
        world->events[place] = world->events[(place - 1) / 2];
    world->events[place] = event;
}

static struct event pop(struct world *world) {
    struct event *events = world->events, first = events[0], last = events[--world->event_count];
    size_t place = 0;
    for (size_t child; (child = 2 * place + 1) < world->event_count; place = child) {
        child += child + 1 < world->event_count && is_earlier(&events[child + 1], &events[child]);
        if (!is_earlier(&events[child], &last)) break;
        events[place] = events[child];
    }
    events[place] = last;
    return first;
}

void world_post(struct world *world, int64_t at, event_handler *handle, void *subject,
                const struct process *needs) {
    if (at < NEVER) push(world, (struct event){at, world->events_posted++, handle, subject, needs});
}

int64_t world_between(struct world *world, int64_t low, int64_t high) {
    return low + (int64_t)random_below(&world->random, (size_t)(high - low + 1));
}

bool world_chance(struct world *world, double probability) {
    return probability > 0 && random_real(&world->random) < 2 * probability - 1;
}

void world_trace(const struct world *world, const char *format, ...) {
    if (!world->trace) return;
    va_list arguments;
    va_start(arguments, format);
    fprintf(world->trace, "%9.4f  ", (double)world->now / NS_PER_S);
    vfprintf(world->trace, format, arguments);
    fputc('\n', world->trace);
    va_end(arguments);
}

void world_violation(struct world *world, const char *format, ...) {
    if (*world->result.violation) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(world->result.violation, VIOLATION_MAX, format, arguments);
    va_end(arguments);
    world_trace(world, "VIOLATION: %s", world->result.violation);
}

/* An event that waits for a paused process keeps its number, and so its order among the others. */
static void run_until(struct world *world, int64_t end) {
    while (world->event_count && world->events[0].at <= end && !*world->result.violation) {
        struct event event = pop(world);
        world->now = event.at;
        if (event.needs && event.needs->paused_until > event.at) {
            event.at = event.needs->paused_until;
            push(world, event);
            continue;
        }
        world->result.events++;
        event.handle(world, event.subject);
    }
    world->now = end;
}

/* The run ends once the job has stayed settled for longer than any timer that could still expire. */
static void run(struct world *world) {
    const struct schedule *schedule = &world->schedule;
    int64_t timers_ns = schedule->silence_ns * 9 / 8 + 16 * schedule->longest_delay_ns;
    int64_t bound = schedule->quiet_at + 3 * (timers_ns + schedule->think_ns);
    run_until(world, schedule->quiet_at);
    for (int64_t since = world->now; world->now - since < timers_ns && !*world->result.violation;) {
        run_until(world, world->now + schedule->silence_ns / 8);
        if (!check_settled(world, world->now > bound)) since = world->now;
    }
    check_connections(world);
}

static void destroy(struct world *world) {
    for (int job = 0; job < world->job_count; job++)
        for (int member = 0; member < world->jobs[job].size; member++)
            machine_free(&world->jobs[job].nodes[member]->machine);
    for (struct block *block = world->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    free(world->events);
}

struct simulation_result simulate(uint64_t seed, FILE *trace) {
    struct world world = {.random = seed, .now = 1, .trace = trace};
    struct schedule *schedule = &world.schedule;
    world.random = random_next(&world.random);
    schedule_generate(&world);
    schedule_print(&world);
    ranks_start(&world);
    for (struct fault *fault = schedule->faults; fault < schedule->faults + schedule->fault_count; fault++)
        world_post(&world, fault->start, ranks_apply_fault, fault, NULL);
    world_post(&world, schedule->named_by, check_named, NULL, NULL);
    run(&world);
    world.result.ranks = schedule->size;
    world.result.majority_checked = schedule->must_go_on && !schedule->nobody_lost;
    world.result.outage_checked = schedule->nobody_lost;
    world.result.simulated_ns = world.now;
    destroy(&world);
    return world.result;
}
