#include "base/sized.h"

#include <string.h>

#include "base/error.h"
#include "base/types.h"

enum { LARGEST_STRUCT = 16384 };

static gsync_status size_of(const char *type, const void *theirs, size_t *size) {
    memcpy(size, theirs, sizeof *size);
    if (*size >= sizeof *size && *size <= LARGEST_STRUCT) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "%s.size is %zu: start from GSYNC_INIT(%s)", type, *size, type);
}

gsync_status sized_read(const char *type, const void *theirs, void *ours, size_t our_size) {
    memset(ours, 0, our_size);
    if (theirs) {
        size_t size;
        TRY(size_of(type, theirs, &size));
        for (size_t i = our_size; i < size; i++)
            if (((const char *)theirs)[i])
                return FAIL(GSYNC_ERR_UNSUPPORTED,
                            "%s sets a field that gradsync %s lacks: upgrade the library", type,
                            gsync_version());
        memcpy(ours, theirs, min_size(size, our_size));
    }
    memcpy(ours, &our_size, sizeof our_size);
    return GSYNC_OK;
}

gsync_status sized_write(const char *type, const void *ours, size_t our_size, void *theirs) {
    if (!theirs) return FAIL(GSYNC_ERR_ARGUMENT, "the %s to fill in is NULL", type);
    size_t size;
    TRY(size_of(type, theirs, &size));
    memset(theirs, 0, size);
    memcpy(theirs, ours, min_size(size, our_size));
    memcpy(theirs, &size, sizeof size);
    return GSYNC_OK;
}
