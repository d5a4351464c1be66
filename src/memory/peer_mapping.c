#include "memory/peer_mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "os/pages.h"

/* More than one, so that stale windows go faster than new ones come. */
enum { SWEPT_FOR_EACH_NEW = 8 };

struct window {
    uint64_t range;
    size_t length;
    char *address;
};

/* Freeing is a local call, so nobody tells us. But it leaves a hole in the file. */
static bool was_freed(const struct peer_mapping *windows, const struct window *window) {
    off_t data = lseek(shared_file_descriptor(windows->file), (off_t)window->range, SEEK_DATA);
    return data < 0 || (uint64_t)data >= window->range + window->length;
}

static void sweep(struct peer_mapping *windows) {
    for (size_t i = 0; i < SWEPT_FOR_EACH_NEW && windows->count > 0; i++) {
        size_t index = windows->swept++ % windows->count;
        struct window *window = &windows->open[index];
        if (!was_freed(windows, window)) continue;
        munmap(window->address, window->length);
        memmove(window, window + 1, (--windows->count - index) * sizeof *window);
    }
}

static gsync_status open_window(struct peer_mapping *windows, const struct exposure *exposure,
                                size_t *index) {
    sweep(windows);
    if (!ARRAY_RESERVE(windows->open, windows->capacity, windows->count + 1))
        return FAIL_MEMORY("the list of a peer's buffers");
    void *address;
    TRY(shared_file_map_range(windows->file, exposure->range, exposure->length, &address));
    pages_hide_from_children(address, exposure->length);
    *index = ARRAY_COUNT_BELOW(windows->open, windows->count, exposure->range);
    struct window *window = &windows->open[*index];
    memmove(window + 1, window, (windows->count++ - *index) * sizeof *window);
    *window = (struct window){exposure->range, exposure->length, address};
    return GSYNC_OK;
}

gsync_status peer_mapping_find(struct peer_mapping *windows, const struct exposure *exposure, size_t bytes,
                               char **address) {
    if (!windows->file) {
        *address = exposure->address;
        return GSYNC_OK;
    }
    size_t index = ARRAY_COUNT_BELOW(windows->open, windows->count, exposure->range);
    if (index == windows->count || windows->open[index].range != exposure->range)
        TRY(open_window(windows, exposure, &index));
    const struct window *window = &windows->open[index];
    if (exposure->offset > window->length || bytes > window->length - exposure->offset)
        return FAIL(GSYNC_ERR_CORRUPT, "a peer's buffer lies outside its allocation");
    *address = window->address + exposure->offset;
    return GSYNC_OK;
}

void peer_mapping_close(struct peer_mapping *windows) {
    for (size_t i = 0; i < windows->count; i++) munmap(windows->open[i].address, windows->open[i].length);
    free(windows->open);
    shared_file_release(windows->file);
    *windows = (struct peer_mapping){0};
}
