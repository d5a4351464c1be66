#ifndef COORDINATOR_FIXTURE_H
#define COORDINATOR_FIXTURE_H

#include "device/fixture.h"

/* `limits` may be NULL. */
static inline gsync_coordinator *open_coordinator(int devices, size_t tile_bytes, const uint64_t *limits) {
    gsync_coordinator *coordinator;
    CHECK_OK(gsync_coordinator_create(
        &(gsync_coordinator_config){sizeof(gsync_coordinator_config), .tile_bytes = tile_bytes},
        &coordinator));
    for (int d = 0; d < devices; d++) {
        gsync_device_config config = device_config(d);
        config.memory_limit = limits ? limits[d] : 0;
        CHECK_OK(gsync_coordinator_add_device(coordinator, &config));
    }
    return coordinator;
}

#define SPLIT(type, pointer, ...) \
    { GSYNC_ARGUMENT_SPLIT, type, .data = pointer, __VA_ARGS__ }
#define REPLICATED(type, pointer, elements) \
    { GSYNC_ARGUMENT_REPLICATED, type, pointer, .count = elements }
#define REDUCED(type, pointer, elements, how) \
    { GSYNC_ARGUMENT_REDUCED, type, pointer, elements, .op = how }
#define SCALAR(type, pointer) \
    { GSYNC_ARGUMENT_SCALAR, type, .data = pointer }
#define ARRAY(how, which, ...) \
    { GSYNC_ARGUMENT_##how, .array = which, __VA_ARGS__ }

#define OPERATION(what, elements, ...)                                                 \
    ((gsync_operation){sizeof(gsync_operation), GSYNC_OPERATION_##what, elements,      \
                       sizeof(gsync_argument[]){__VA_ARGS__} / sizeof(gsync_argument), \
                       .arguments = (gsync_argument[]){__VA_ARGS__}})

#endif
