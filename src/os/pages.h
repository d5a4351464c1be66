/* Control over the pages of a mapping. */
#ifndef OS_PAGES_H
#define OS_PAGES_H

#include <gradsync/core.h>

enum { HUGE_PAGE_BYTES = 2 << 20 };

/* Maps zeroed private memory that costs nothing until it is touched, in huge pages where the kernel can.
 * Returns NULL on failure. The caller releases it with munmap. */
void *pages_map_sparse(size_t bytes);

/* Faults the pages of a new shared mapping in now, as huge pages where the kernel can. */
void pages_populate(char *address, size_t bytes);

/* Keeps a mapping out of forked children. */
void pages_hide_from_children(void *address, size_t bytes);

/* Replaces whole shared pages with private ones that hold the same data. */
gsync_status pages_make_private(char *address, size_t bytes);

#endif
