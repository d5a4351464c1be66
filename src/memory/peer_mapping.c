#include "memory/peer_mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "os/pages.h"

/* Each new mapping checks this many old ones, so that stale mappings go faster than new ones come. */
enum { SWEPT_FOR_EACH_NEW = 8 };

struct mapped_allocation {
    uint64_t range;
    size_t length;
    char *address;
};

/* gsync_free is a local call, so the peer does not report it. But it leaves a hole in the file. */
static bool was_freed(const struct peer_mapping *mapping, const struct mapped_allocation *mapped) {
    off_t data = lseek(shared_file_descriptor(mapping->file), (off_t)mapped->range, SEEK_DATA);
    return data < 0 || (uint64_t)data >= mapped->range + mapped->length;
}

static void sweep(struct peer_mapping *mapping) {
    for (size_t i = 0; i < SWEPT_FOR_EACH_NEW && mapping->count > 0; i++) {
        size_t index = mapping->swept++ % mapping->count;
        struct mapped_allocation *mapped = &mapping->allocations[index];
        if (!was_freed(mapping, mapped)) continue;
        munmap(mapped->address, mapped->length);
        memmove(mapped, mapped + 1, (--mapping->count - index) * sizeof *mapped);
    }
}

static gsync_status map_allocation(struct peer_mapping *mapping, const struct arena_location *location,
                                   size_t *index) {
    sweep(mapping);
    if (!ARRAY_RESERVE(mapping->allocations, mapping->capacity, mapping->count + 1))
        return FAIL_MEMORY("the list of a peer's buffers");
    void *address;
    TRY(shared_file_map_range(mapping->file, location->range, location->length, &address));
    pages_hide_from_children(address, location->length);
    *index = ARRAY_COUNT_BELOW(mapping->allocations, mapping->count, location->range);
    struct mapped_allocation *mapped = &mapping->allocations[*index];
    memmove(mapped + 1, mapped, (mapping->count++ - *index) * sizeof *mapped);
    *mapped = (struct mapped_allocation){location->range, location->length, address};
    return GSYNC_OK;
}

gsync_status peer_mapping_find(struct peer_mapping *mapping, const struct arena_location *location,
                               size_t bytes, char **address) {
    if (!mapping->file) {
        *address = location->address;
        return GSYNC_OK;
    }
    size_t index = ARRAY_COUNT_BELOW(mapping->allocations, mapping->count, location->range);
    if (index == mapping->count || mapping->allocations[index].range != location->range)
        TRY(map_allocation(mapping, location, &index));
    const struct mapped_allocation *mapped = &mapping->allocations[index];
    if (location->offset > mapped->length || bytes > mapped->length - location->offset)
        return FAIL(GSYNC_ERR_CORRUPT, "a peer's buffer lies outside its allocation");
    *address = mapped->address + location->offset;
    return GSYNC_OK;
}

void peer_mapping_close(struct peer_mapping *mapping) {
    for (size_t i = 0; i < mapping->count; i++)
        munmap(mapping->allocations[i].address, mapping->allocations[i].length);
    free(mapping->allocations);
    shared_file_release(mapping->file);
}
