/* One process for each GPU, and one flat bf16 gradient buffer that never leaves the GPU's stream.
 *
 *     gradsync run -n 8 -- multi_gpu [cuda|opencl|host] [ELEMENTS]
 *
 * A CUDA program can pass its own memory and stream instead: (gsync_memory){pointer, 0} from cudaMalloc, and
 * (gsync_queue *)stream. The gradient then goes by NCCL, or by our own path if ranks share a GPU. */
#include <gradsync.h>
#include <math.h>
#include <string.h>

#include "common/report.h"

enum { STEPS = 20 };

static const char SOURCE[] = {
#include "multi_gpu.kernel.inc"
    0};

/* Local rank r takes the backend's device r, and wraps around if there are fewer. */
static gsync_device *open_own_device(const gsync_group *group, const char *backend) {
    gsync_device_config config = GSYNC_INIT(gsync_device_config);
    while (strcmp(backend, gsync_device_backend_name(config.backend)) != 0)
        if (config.backend++ == GSYNC_DEVICE_CUDA) die("usage: multi_gpu [cuda|opencl|host] [ELEMENTS]");
    int count = gsync_device_backend_count(config.backend);
    config.ordinal = count ? gsync_local_rank(group) % count : 0;
    gsync_device *device;
    check(gsync_device_create(&config, &device));
    return device;
}

static void launch(gsync_program *program, gsync_queue *stream, const char *kernel, size_t count,
                   gsync_memory out, gsync_memory in, float scalar) {
    const void *arguments[] = {&out, &in, &scalar};
    gsync_launch call = {
        .size = sizeof call, .kernel = kernel, .count = count, .argument_count = 3, .arguments = arguments};
    check(gsync_program_launch(program, stream, &call));
}

int main(int argc, char **argv) {
    size_t count = argc > 2 ? (size_t)number_option("ELEMENTS", argv[2], 1, 1L << 36) : 25000000;
    gsync_group *group;
    check(gsync_group_create(NULL, &group));
    gsync_device *device = open_own_device(group, argc > 1 ? argv[1] : "cuda");

    gsync_reducer *reducer;
    gsync_reducer_config config = GSYNC_INIT(gsync_reducer_config);
    check(gsync_exchange_create(group, &device, 1, NULL, &config.exchange));
    check(gsync_reducer_create(group, &config, count, &reducer));

    gsync_queue *stream;
    gsync_program *program;
    gsync_memory weights, gradient;
    check(gsync_queue_create(device, &stream));
    check(gsync_reducer_set_queues(reducer, &stream));
    check(gsync_program_create(device, SOURCE, &program));
    check(gsync_device_alloc(device, count * sizeof(float), &weights));
    check(gsync_device_alloc(device, count * gsync_dtype_size(GSYNC_BF16), &gradient));
    check(gsync_device_zero(device, stream, weights, count * sizeof(float)));
    check(gsync_exchange_broadcast(config.exchange, &weights, count, GSYNC_F32, 0, &stream));

    for (int step = 0; step < STEPS; step++) {
        launch(program, stream, "backward", count, gradient, weights, (float)gsync_rank(group) + 1);
        check(gsync_reducer_sync_devices(reducer, &gradient, count, GSYNC_BF16));
        launch(program, stream, "update", count, weights, gradient, 0.5F);
    }

    float last, best = (float)(gsync_world_size(group) + 1) / 2;
    gsync_reducer_stats stats = GSYNC_INIT(gsync_reducer_stats);
    check(gsync_device_read(device, stream, &last, (gsync_memory){weights.handle, (count - 1) * sizeof last},
                            sizeof last));
    check(gsync_queue_synchronize(device, stream));
    check(gsync_reducer_get_stats(reducer, &stats));
    if (!(fabsf(last - best) < best / 100)) die("the weights reached %g, not %g", last, best);
    if (gsync_rank(group) == 0)
        say("%d rank(s) reached %.2f; %.1f MB of bf16 took %.2f ms a step on the %s path",
            gsync_world_size(group), last, 2e-6 * (double)count, stats.communication_seconds * 1e3 / STEPS,
            gsync_device_path_name(stats.device_path));

    gsync_reducer_destroy(reducer);
    gsync_exchange_destroy(config.exchange);
    gsync_program_destroy(program);
    gsync_queue_destroy(device, stream);
    gsync_device_destroy(device);
    gsync_group_destroy(group);
    return 0;
}
