/* One kernel on one OpenCL device: through the coordinator, and called directly as OpenCL programs do, with a
 * work-item for each element. The two take turns, on data that stays on the device. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "measure.h"

enum { RUNS = 41 };

struct direct {
    cl_command_queue queue;
    cl_kernel kernel;
    cl_mem x;
};

static void must_cl(cl_int code) {
    if (code == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL error %d\n", code);
    exit(1);
}

static struct direct open_direct(cl_context context, cl_mem x) {
    const char *source =
        "__kernel void iterate(__global float *x, int rounds) { size_t i = get_global_id(0); " ITERATE " }";
    cl_device_id id;
    cl_int code;
    must_cl(clGetContextInfo(context, CL_CONTEXT_DEVICES, sizeof id, &id, NULL));
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    must_cl(clBuildProgram(program, 1, &id, "", NULL, NULL));
    struct direct direct = {clCreateCommandQueue(context, id, 0, NULL),
                            clCreateKernel(program, "iterate", &code), x};
    must_cl(code);
    return direct;
}

static double run_direct(const struct direct *direct, size_t count, int rounds) {
    double start = now();
    must_cl(clSetKernelArg(direct->kernel, 0, sizeof direct->x, &direct->x));
    must_cl(clSetKernelArg(direct->kernel, 1, sizeof rounds, &rounds));
    must_cl(clEnqueueNDRangeKernel(direct->queue, direct->kernel, 1, NULL, &count, NULL, 0, NULL, NULL));
    must_cl(clFinish(direct->queue));
    return now() - start;
}

int main(int argc, char **argv) {
    gsync_coordinator *coordinator;
    gsync_array *x;
    gsync_device_info info = GSYNC_INIT(gsync_device_info);
    gsync_device_config config = {sizeof config, GSYNC_DEVICE_OPENCL,
                                  .ordinal = argc > 1 ? atoi(argv[1]) : 0};
    must(gsync_coordinator_create(NULL, &coordinator));
    must(gsync_coordinator_add_device(coordinator, &config));
    gsync_device *device = gsync_coordinator_device(coordinator, 0);
    must(gsync_device_get_info(device, &info));
    size_t count = (size_t)info.compute_units << (info.is_gpu ? 17 : 14);
    must(gsync_array_create(coordinator, GSYNC_F32, count, 1, NULL, &x));
    struct direct direct = open_direct(gsync_device_context(device), gsync_array_memory(x)->handle);
    printf("%s, median of %d\n%10s %14s %10s\n", info.name, RUNS, "direct ms", "coordinator ms", "overhead");

    int rounds = 64;
    for (int long_runs = 0; long_runs < 10; long_runs++) /* ten in a row, since one may be long by chance */
        if (run_direct(&direct, count, rounds) < 0.0105) rounds += rounds / 16, long_runs = -1;
    for (int size = 0; size < 2; size++, rounds *= 4) {
        double theirs[RUNS], ours[RUNS];
        for (int run = 0; run < RUNS; run++) {
            theirs[run] = run_direct(&direct, count, rounds);
            ours[run] = iterate(coordinator, (gsync_argument){.array = x}, count, rounds, NULL, NULL);
        }
        double plain = median(theirs, RUNS), coordinated = median(ours, RUNS);
        printf("%10.2f %14.2f %+9.1f%%\n", 1e3 * plain, 1e3 * coordinated, 100 * (coordinated / plain - 1));
    }
    gsync_coordinator_destroy(coordinator);
    return 0;
}
