#include "os/pages.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

void *pages_map_sparse(size_t bytes) {
    void *address =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) return NULL;
    madvise(address, bytes, MADV_HUGEPAGE);
    return address;
}

/* MADV_COLLAPSE works even where huge pages are not the default for shared memory, but it needs one page of
 * each huge page to be present. */
void pages_populate(char *address, size_t bytes) {
    for (size_t at = 0; at < bytes; at += HUGE_PAGE_BYTES) ((volatile char *)address)[at] = 0;
    if (bytes >= HUGE_PAGE_BYTES) madvise(address, bytes, MADV_COLLAPSE);
    madvise(address, bytes, MADV_POPULATE_WRITE);
}

void pages_hide_from_children(void *address, size_t bytes) { madvise(address, bytes, MADV_DONTFORK); }

/* The first and last pages may also hold data that other threads are writing, so they are copied again just
 * before the swap. */
gsync_status pages_make_private(char *address, size_t bytes) {
    size_t page = (size_t)getpagesize();
    char *copy = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return FAIL_ERRNO("cannot copy a shared buffer");
    memcpy(copy, address, bytes);
    memcpy(copy, address, page);
    memcpy(copy + bytes - page, address + bytes - page, page);
    if (mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, address) != MAP_FAILED) return GSYNC_OK;
    gsync_status status = FAIL_ERRNO("cannot replace a shared buffer");
    munmap(copy, bytes);
    return status;
}
