/* The signatures of the kernels that a source declares. Knowing their parameters lets us check every
 * launch, and generate the entry point that each backend needs. */
#ifndef DEVICE_SIGNATURE_H
#define DEVICE_SIGNATURE_H

#include <gradsync/device.h>

enum { KERNEL_NAME_MAX = 64, PARAMETER_TYPE_MAX = 96 };

struct kernel_parameter {
    char type[PARAMETER_TYPE_MAX], name[KERNEL_NAME_MAX];
    bool is_pointer, is_const;
    bool has_dtype; /* always true of a scalar */
    gsync_dtype dtype;
};

struct kernel_signature {
    char name[KERNEL_NAME_MAX];
    int parameter_count;
    struct kernel_parameter parameters[GSYNC_MAX_ARGUMENTS];
};

/* Finds each KERNEL(name, parameters) in the source. The caller frees *signatures. */
gsync_status kernel_signatures_parse(const char *source, struct kernel_signature **signatures, int *count);

/* Builds the text that a backend compiles: the dialect, the source, and an entry point `entry_NAME` for
 * each kernel. The caller frees *text. */
gsync_status source_translate(gsync_device_backend backend, const char *source,
                              const struct kernel_signature *signatures, int count, char **text);

/* Returns the line of that text on which the source begins. */
int source_first_line(void);

#endif
