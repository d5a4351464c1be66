/* What every part of the API shares: statuses, element types and reduction operations.
 *
 * Conventions:
 *   - A call that can fail returns a gsync_status. Outputs come last and are set only on success.
 *   - A config struct begins with its own size and only grows at the end. Start from GSYNC_INIT:
 *         gsync_group_config config = GSYNC_INIT(gsync_group_config);
 *     A field left at zero takes its environment variable, if it has one, and else its default.
 *     A NULL config leaves every field at zero. Structs that a call fills in carry their size too.
 *   - Structs without a size come in arrays or by value, and never change.
 *   - *_create makes an object and *_destroy, which accepts NULL, ends it. *_get_* fills in outputs; a call
 *     named by a noun alone returns its answer and cannot fail. *_synchronize waits for an object's work,
 *     and *_wait for one request or task, which it frees. */
#ifndef GRADSYNC_CORE_H
#define GRADSYNC_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GSYNC_VERSION_MAJOR 0
#define GSYNC_VERSION_MINOR 1
#define GSYNC_VERSION_PATCH 0

#ifdef __cplusplus
#define GSYNC_API extern "C" __attribute__((visibility("default")))
#define GSYNC_INIT(type)            \
    ([] {                           \
        type sized_{};              \
        sized_.size = sizeof(type); \
        return sized_;              \
    }())
#else
#define GSYNC_API __attribute__((visibility("default")))
#define GSYNC_INIT(type) ((type){.size = sizeof(type)})
#endif

typedef enum gsync_status {
    GSYNC_OK = 0,
    GSYNC_ERR_ARGUMENT = 1,    /* a bad argument or setting; nothing was done */
    GSYNC_ERR_MEMORY = 2,      /* out of host or device memory */
    GSYNC_ERR_SYSTEM = 3,      /* the operating system refused something */
    GSYNC_ERR_MISMATCH = 4,    /* ranks disagree on a call, a setting or a version */
    GSYNC_ERR_TIMEOUT = 5,     /* a rank did not arrive in time */
    GSYNC_ERR_PEER = 6,        /* a rank died, left, fell silent or cannot be reached */
    GSYNC_ERR_ABORTED = 7,     /* gsync_group_abort, or an interrupt check, ended the wait */
    GSYNC_ERR_CORRUPT = 8,     /* received or stored data is damaged */
    GSYNC_ERR_UNSUPPORTED = 9, /* a driver, library or feature is not available here */
    GSYNC_ERR_DEVICE = 10,     /* a device or its compiler failed */
    GSYNC_ERR_DENIED = 11,     /* the job's secret is missing or wrong */
    GSYNC_ERR_STATE = 12       /* the call makes no sense in the object's present state */
} gsync_status;

typedef enum gsync_dtype {
    GSYNC_F32 = 0,
    GSYNC_F64 = 1,
    GSYNC_F16 = 2,
    GSYNC_BF16 = 3,
    GSYNC_I8 = 4,
    GSYNC_U8 = 5,
    GSYNC_I16 = 6,
    GSYNC_U16 = 7,
    GSYNC_I32 = 8,
    GSYNC_U32 = 9,
    GSYNC_I64 = 10,
    GSYNC_U64 = 11
} gsync_dtype;

/* 16-bit floats are combined in float32 and rounded once, at the end. Subnormals are kept.
 * Integer sums and products wrap around. */
typedef enum gsync_op {
    GSYNC_SUM = 0,
    GSYNC_AVG = 1, /* the mean; integers are summed in 64 bits, and it rounds towards zero */
    GSYNC_PROD = 2,
    GSYNC_MIN = 3, /* NaN if any rank holds NaN; -0 is below +0 */
    GSYNC_MAX = 4,
    GSYNC_BAND = 5, /* the bitwise operations take integers only */
    GSYNC_BOR = 6,
    GSYNC_BXOR = 7
} gsync_op;

/* The library's version, such as "0.1.0". */
GSYNC_API const char *gsync_version(void);

/* The message of this thread's last failed call. Valid until the thread's next failure. */
GSYNC_API const char *gsync_last_error(void);

/* The rank at fault in this thread's last failed call, or -1 if there is none. */
GSYNC_API int gsync_last_error_rank(void);

/* Bytes in one element, or 0 if `dtype` is not a type. */
GSYNC_API size_t gsync_dtype_size(gsync_dtype dtype);

/* Short names, such as "bf16", "sum" and "timeout". Never NULL. */
GSYNC_API const char *gsync_dtype_name(gsync_dtype dtype);
GSYNC_API const char *gsync_op_name(gsync_op op);
GSYNC_API const char *gsync_status_name(gsync_status status);

/* While the calling thread waits for other ranks it calls `check` about every 20 ms. If that returns
 * true, the group is aborted and the call fails with GSYNC_ERR_ABORTED. This is how a program that
 * handles SIGINT itself gets a waiting call back. NULL removes the check. */
GSYNC_API void gsync_set_interrupt_check(bool (*check)(void *context), void *context);

#endif
