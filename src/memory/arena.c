#include "memory/arena.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/types.h"
#include "os/pages.h"
#include "os/process_lock.h"
#include "os/system.h"

struct arena_allocation {
    char *address;
    size_t length;
    uint64_t range;
    bool detached;
};

static struct process_lock lock;
static struct arena {
    struct shared_file *file;
    size_t references;
    uint64_t end;
    void *allocations; /* a tree of tsearch, by address */
} arena;
static _Atomic bool in_use; /* whether there are allocations, to read without the lock */
static _Atomic uint64_t detachments;

static void lock_arena(void) {
    if (process_lock(&lock)) arena = (struct arena){0};
}

static void unlock_arena(void) {
    atomic_store_explicit(&in_use, arena.allocations != NULL, memory_order_relaxed);
    process_unlock(&lock);
}

gsync_status arena_retain(struct shared_file **file) {
    lock_arena();
    gsync_status status = arena.file ? GSYNC_OK : shared_file_create(0, &arena.file);
    if (status == GSYNC_OK) {
        arena.references++;
        *file = arena.file;
    }
    unlock_arena();
    return status;
}

void arena_release(void) {
    lock_arena();
    if (--arena.references == 0) {
        shared_file_release(arena.file);
        arena = (struct arena){0};
    }
    unlock_arena();
}

/* Allocations never overlap each other, so any that overlaps the key counts as equal to it. */
static int by_address(const void *left, const void *right) {
    const struct arena_allocation *a = left, *b = right;
    uintptr_t first = (uintptr_t)a->address, second = (uintptr_t)b->address;
    if (first < second) return second - first < a->length ? 0 : -1;
    return first - second < b->length ? 0 : 1;
}

static struct arena_allocation *find_allocation(const void *buffer, size_t bytes) {
    struct arena_allocation key = {(char *)buffer, .length = 1};
    struct arena_allocation **node = tfind(&key, &arena.allocations, by_address);
    if (!node) return NULL;
    return bytes <= (*node)->length - (size_t)(key.address - (*node)->address) ? *node : NULL;
}

/* The kernel does not account for shared memory when it is mapped, so a size that cannot fit would otherwise
 * end in the out-of-memory killer. */
static gsync_status check_fits(size_t bytes) {
    uint64_t total = system_memory_and_swap();
    if (bytes <= total) return GSYNC_OK;
    return FAIL(GSYNC_ERR_MEMORY, "cannot allocate %zu bytes: this host has %zu", bytes, (size_t)total);
}

static gsync_status record(struct arena_allocation allocation) {
    struct arena_allocation *kept = malloc(sizeof *kept);
    if (kept) *kept = allocation;
    if (kept && tsearch(kept, &arena.allocations, by_address)) return GSYNC_OK;
    free(kept);
    return FAIL_MEMORY("the list of shared buffers");
}

static gsync_status allocate_locked(size_t length, void **buffer) {
    uint64_t range = length >= HUGE_PAGE_BYTES ? round_up(arena.end, HUGE_PAGE_BYTES) : arena.end;
    TRY(shared_file_grow(arena.file, range + length));
    arena.end = range + length;
    TRY(shared_file_map_range(arena.file, range, length, buffer));
    gsync_status status = record((struct arena_allocation){*buffer, length, range, false});
    if (status != GSYNC_OK) munmap(*buffer, length);
    return status;
}

gsync_status arena_alloc(size_t bytes, void **buffer) {
    TRY(check_fits(bytes));
    size_t length = round_up(max_size(bytes, 1), (size_t)getpagesize());
    struct shared_file *file;
    TRY(arena_retain(&file));
    void *address = NULL;
    lock_arena();
    gsync_status status = allocate_locked(length, &address);
    unlock_arena();
    if (status != GSYNC_OK) {
        arena_release();
        return status;
    }
    pages_populate(address, length);
    *buffer = address;
    return GSYNC_OK;
}

void arena_free(void *buffer) {
    lock_arena();
    struct arena_allocation *found = find_allocation(buffer, 0), freed = {0};
    if (found && found->address == buffer) {
        freed = *found;
        tdelete(found, &arena.allocations, by_address);
        free(found);
    }
    struct shared_file *file = arena.file;
    unlock_arena();
    if (!freed.address) return;
    munmap(freed.address, freed.length);
    shared_file_discard(file, freed.range, freed.length);
    arena_release();
}

struct arena_location arena_locate(const void *buffer, size_t bytes) {
    struct arena_location location = {0};
    if (bytes == 0 || !atomic_load_explicit(&in_use, memory_order_relaxed)) return location;
    lock_arena();
    const struct arena_allocation *owner = find_allocation(buffer, bytes);
    if (owner && !owner->detached)
        location = (struct arena_location){owner->range, owner->length, (const char *)buffer - owner->address,
                                           (char *)buffer};
    unlock_arena();
    return location;
}

gsync_status arena_detach(void *buffer, size_t bytes) {
    lock_arena();
    struct arena_allocation *owner = find_allocation(buffer, bytes);
    if (owner) owner->detached = true;
    atomic_fetch_add(&detachments, 1);
    unlock_arena();
    size_t page = (size_t)getpagesize(), before = (uintptr_t)buffer % page;
    return owner ? pages_make_private((char *)buffer - before, round_up(before + bytes, page)) : GSYNC_OK;
}

uint64_t arena_detachments(void) { return atomic_load(&detachments); }
