/* N-dimensional arrays cross the API as DLPack tensors. A program without <dlpack/dlpack.h> can use every
 * call that takes none. */
#ifndef GRADSYNC_TENSOR_H
#define GRADSYNC_TENSOR_H

#include "core.h"

#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

/* Gradients are float16, bfloat16, float32 or float64, of one lane, aligned to their element. Strides
 * count elements and may be negative; NULL strides mean row-major. Elements must not overlap. A call copies
 * the shape and strides, and touches no byte between the elements. */
#ifdef DLPACK_DLPACK_H_
typedef DLTensor gsync_tensor;
#else
typedef struct gsync_tensor_needs_dlpack gsync_tensor;
#endif

#define GSYNC_MAX_DIMENSIONS 16

/* Describes row-major host memory. The tensor points to `shape`, which must outlive it. */
GSYNC_API gsync_status gsync_tensor_wrap(void *data, gsync_dtype dtype, int ndim, const int64_t *shape,
                                         gsync_tensor *tensor);

#endif
