/* Static load balancing by proportional partitioning. The policy gives each device a weight: equal, its
 * free memory, its nominal compute rate or its measured throughput. Each device then gets a contiguous
 * range in proportion to its weight, capped by what fits in its memory. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/sized.h"
#include "base/types.h"
#include "coordinator/coordinator.h"

gsync_status coordinator_check_policy(gsync_policy policy) {
    if ((unsigned)policy <= GSYNC_POLICY_MEASURED) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "%d is not a policy", policy);
}

gsync_status coordinator_check_ranges(const gsync_coordinator *coordinator,
                                      const gsync_assignment *assignments, size_t count) {
    size_t covered = 0;
    for (int d = 0; d < coordinator->count; d++) {
        if (assignments[d].first != covered || assignments[d].count > count - covered)
            return FAIL(GSYNC_ERR_ARGUMENT,
                        "device %d is assigned %zu elements from %zu, but %zu are left from %zu", d,
                        assignments[d].count, assignments[d].first, count - covered, covered);
        covered += assignments[d].count;
    }
    if (covered == count) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "the assignments cover %zu elements of %zu", covered, count);
}

static struct measured_throughput *find_throughput(gsync_coordinator *coordinator,
                                                   const gsync_workload *workload) {
    for (size_t i = 0; i < min_size(coordinator->throughputs_added, THROUGHPUTS_MAX); i++) {
        struct measured_throughput *known = &coordinator->throughputs[i];
        if (known->kind == workload->kind && strncmp(known->name, workload->name, KERNEL_NAME_MAX - 1) == 0)
            return known;
    }
    return NULL;
}

/* Updates each device's rate with an exponential moving average. Repeatedly dividing the work in
 * proportion to these rates converges on all devices finishing together, even if each also has a fixed
 * cost. The first run pays for lazy compilation and page faults, so the second replaces it. */
void throughput_record(gsync_coordinator *coordinator, const gsync_workload *workload,
                       const gsync_operation_result *result) {
    pthread_mutex_lock(&coordinator->throughput_lock);
    struct measured_throughput *known = find_throughput(coordinator, workload);
    if (!known) {
        known = &coordinator->throughputs[coordinator->throughputs_added++ % THROUGHPUTS_MAX];
        *known = (struct measured_throughput){.kind = workload->kind};
        snprintf(known->name, sizeof known->name, "%s", workload->name);
    }
    for (int d = 0; d < result->device_count; d++) {
        const gsync_device_result *share = &result->devices[d];
        if (share->count == 0 || share->seconds <= 0) continue;
        double rate = (double)share->count / share->seconds;
        known->rates[d] = known->runs < 2 || known->rates[d] == 0 ? rate : (known->rates[d] + rate) / 2;
    }
    known->runs++;
    pthread_mutex_unlock(&coordinator->throughput_lock);
}

static bool weigh_by_throughput(gsync_coordinator *coordinator, const gsync_workload *workload,
                                double *weights) {
    pthread_mutex_lock(&coordinator->throughput_lock);
    const struct measured_throughput *known = find_throughput(coordinator, workload);
    bool complete = known != NULL;
    for (int d = 0; d < coordinator->count && complete; d++) complete = (weights[d] = known->rates[d]) > 0;
    pthread_mutex_unlock(&coordinator->throughput_lock);
    return complete;
}

/* The weight is compute units x vector lanes x clock. A factor that one driver does not report is left out
 * for all devices, so that the weights stay comparable. */
static void weigh_by_compute(const gsync_coordinator *coordinator, double *weights) {
    bool clocks = true, lanes = true;
    for (int d = 0; d < coordinator->count; d++) {
        clocks &= device_info(coordinator->devices[d].device)->clock_mhz > 0;
        lanes &= device_info(coordinator->devices[d].device)->lanes > 0;
    }
    for (int d = 0; d < coordinator->count; d++) {
        const gsync_device_info *info = device_info(coordinator->devices[d].device);
        weights[d] =
            fmax(info->compute_units, 1) * (lanes ? info->lanes : 1) * (clocks ? info->clock_mhz : 1);
    }
}

/* Logical devices on the same physical memory divide its free bytes equally. */
static gsync_status find_available_bytes(const gsync_coordinator *coordinator, double *bytes) {
    for (int d = 0; d < coordinator->count; d++) {
        gsync_device *device = coordinator->devices[d].device;
        struct device_usage usage;
        TRY(coordinator_blame(d, device_get_usage(device, &usage)));
        int sharers = 0;
        for (int other = 0; other < coordinator->count; other++)
            sharers += memcmp(device_info(device)->uuid,
                              device_info(coordinator->devices[other].device)->uuid, UUID_BYTES) == 0;
        bytes[d] = fmax(1, fmin((double)usage.available, (double)usage.free / sharers));
    }
    return GSYNC_OK;
}

/* Finds the most elements that fit on each device. If the work does not fit on all of them together it
 * will be streamed anyway, so then there is no bound. */
static void find_bounds(int devices, const gsync_workload *workload, const double *room, size_t *bounds) {
    double total = 0;
    for (int d = 0; d < devices; d++) {
        double fits = floor(room[d] / (double)workload->memory_bytes * (double)workload->count);
        bounds[d] = fits < (double)workload->count ? (size_t)fits : workload->count;
        total += (double)bounds[d];
    }
    for (int d = 0; d < devices && total < (double)workload->count; d++) bounds[d] = workload->count;
}

/* Distributes `left` elements in proportion to the weights, in rounds, so that what a full device cannot
 * take goes to the others. The remainder of the rounding goes round-robin. */
static void distribute(int devices, size_t left, const double *weights, const size_t *bounds,
                       gsync_assignment *shares) {
    for (size_t given = 1; given > 0 && left > 0; left -= given) {
        double total = 0;
        for (int d = 0; d < devices; d++) total += shares[d].count < bounds[d] ? weights[d] : 0;
        given = 0;
        for (int d = 0; d < devices && total > 0; d++) {
            double due = fmin(floor((double)left * weights[d] / total), 0x1p63);
            size_t more = min_size(min_size((size_t)due, left - given), bounds[d] - shares[d].count);
            shares[d].count += more;
            given += more;
        }
    }
    for (int d = 0; left > 0; d = (d + 1) % devices)
        if (shares[d].count < bounds[d]) {
            shares[d].count++;
            left--;
        }
}

static gsync_status assign_ranges(gsync_coordinator *coordinator, const gsync_workload *workload,
                                  gsync_assignment *shares) {
    int devices = coordinator->count;
    gsync_policy policy = workload->policy ? workload->policy : coordinator->config.policy;
    double weights[GSYNC_MAX_DEVICES], room[GSYNC_MAX_DEVICES] = {0};
    size_t bounds[GSYNC_MAX_DEVICES] = {0}, left = workload->count;
    if (policy == GSYNC_POLICY_MEMORY || workload->memory_bytes) TRY(find_available_bytes(coordinator, room));
    for (int d = 0; d < devices; d++) {
        weights[d] = policy == GSYNC_POLICY_MEMORY ? room[d] : 1;
        bounds[d] = workload->count;
    }
    if (workload->memory_bytes) find_bounds(devices, workload, room, bounds);
    if (policy == GSYNC_POLICY_COMPUTE ||
        (policy == GSYNC_POLICY_MEASURED && !weigh_by_throughput(coordinator, workload, weights)))
        weigh_by_compute(coordinator, weights);
    for (int d = 0; d < devices; d++) {
        /* Each device gets at least one element, or it would never be measured again. */
        shares[d] = (gsync_assignment){.count = policy == GSYNC_POLICY_MEASURED && left > 0 && bounds[d] > 0};
        left -= shares[d].count;
    }
    distribute(devices, left, weights, bounds, shares);
    for (int d = 1; d < devices; d++) shares[d].first = shares[d - 1].first + shares[d - 1].count;
    return GSYNC_OK;
}

gsync_status assign_geometry(gsync_coordinator *coordinator, const gsync_workload *workload,
                             gsync_assignment *assignments) {
    bool reduces = workload->kind == GSYNC_OPERATION_REDUCE || workload->kind == GSYNC_OPERATION_DOT;
    for (int d = 0; d < coordinator->count; d++) {
        gsync_assignment *share = &assignments[d];
        struct geometry shape;
        TRY(coordinator_blame(
            d, device_geometry(coordinator->devices[d].device, share->count, workload->complexity,
                               reduces ? sizeof(double) : workload->shared_per_thread, &shape)));
        share->grid_size = reduces ? min_size(shape.grid_size, REDUCTION_BLOCKS) : shape.grid_size;
        share->block_size = shape.block_size;
        share->shared_bytes = shape.shared_bytes;
    }
    return GSYNC_OK;
}

gsync_status coordinator_check_workload(const gsync_workload *workload) {
    if ((unsigned)workload->kind > GSYNC_OPERATION_MATMUL)
        return FAIL(GSYNC_ERR_ARGUMENT, "%d is not a kind of operation", workload->kind);
    if (!(workload->complexity >= 0))
        return FAIL(GSYNC_ERR_ARGUMENT, "complexity is %g: expected 0 or more", workload->complexity);
    if (workload->count > INT64_MAX / 16)
        return FAIL(GSYNC_ERR_ARGUMENT, "a count of %zu is too large", workload->count);
    return coordinator_check_policy(workload->policy);
}

gsync_status gsync_coordinator_assign(gsync_coordinator *coordinator, const gsync_workload *workload,
                                      gsync_assignment *assignments) {
    TRY(coordinator_check(coordinator));
    REQUIRE(workload);
    REQUIRE(assignments);
    gsync_workload ours;
    gsync_assignment shares[GSYNC_MAX_DEVICES] = {0};
    TRY(sized_read("gsync_workload", workload, &ours, sizeof ours));
    TRY(coordinator_check_workload(&ours));
    if (!ours.name) ours.name = "";
    TRY(assign_ranges(coordinator, &ours, shares));
    TRY(assign_geometry(coordinator, &ours, shares));
    memcpy(assignments, shares, coordinator->count * sizeof *shares);
    return GSYNC_OK;
}
