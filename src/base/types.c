#include "base/types.h"

#define TEXT(value) #value
#define VERSION_TEXT(major, minor, patch) TEXT(major) "." TEXT(minor) "." TEXT(patch)
#define NAME_IN(names, index) ((size_t)(index) < COUNT_OF(names) ? (names)[index] : "unknown")

const char *gsync_version(void) {
    return VERSION_TEXT(GSYNC_VERSION_MAJOR, GSYNC_VERSION_MINOR, GSYNC_VERSION_PATCH);
}

size_t gsync_dtype_size(gsync_dtype dtype) { return dtype_is_valid(dtype) ? dtype_size(dtype) : 0; }

const char *gsync_dtype_name(gsync_dtype dtype) {
    static const char *const names[] = {"f32", "f64", "f16", "bf16", "i8",  "u8",
                                        "i16", "u16", "i32", "u32",  "i64", "u64"};
    return NAME_IN(names, dtype);
}

const char *gsync_op_name(gsync_op op) {
    static const char *const names[] = {"sum", "avg", "prod", "min", "max", "band", "bor", "bxor"};
    return NAME_IN(names, op);
}

const char *gsync_status_name(gsync_status status) {
    static const char *const names[] = {"ok",      "argument", "memory",  "system",  "mismatch",
                                        "timeout", "peer",     "aborted", "corrupt", "unsupported",
                                        "device",  "denied",   "state"};
    return NAME_IN(names, status);
}
