/* The parts of OpenBLAS, CLBlast and cuBLAS that we call. They are declared here so that building needs
 * none of them, and tests/device/test_headers.c compares them with the real headers. */
#ifndef DEVICE_BLAS_API_H
#define DEVICE_BLAS_API_H

#include "device/cuda_api.h"
#include "device/opencl_api.h"

typedef struct cublasContext *cublasHandle_t;

// clang-format off
#define CBLAS_CONSTANTS(X) X(CblasRowMajor, 101) X(CblasNoTrans, 111)
#define CBLAS_GEMM(T) (unsigned, unsigned, unsigned, int, int, int, T, const T *, int, const T *, int, T, T *, int)
#define CBLAS_FUNCTIONS(X) \
    X(sgemm, cblas_sgemm, void, CBLAS_GEMM(float)) \
    X(dgemm, cblas_dgemm, void, CBLAS_GEMM(double))

#define CLBLAST_CONSTANTS(X) X(CLBlastLayoutRowMajor, 101) X(CLBlastTransposeNo, 111)
#define CLBLAST_GEMM(T) (unsigned, unsigned, unsigned, size_t, size_t, size_t, T, cl_mem, size_t, size_t, \
                         cl_mem, size_t, size_t, T, cl_mem, size_t, size_t, cl_command_queue *, cl_event *)
#define CLBLAST_FUNCTIONS(X) \
    X(sgemm, CLBlastSgemm, int, CLBLAST_GEMM(float)) \
    X(dgemm, CLBlastDgemm, int, CLBLAST_GEMM(double)) \
    X(clear_cache, CLBlastClearCache, int, (void))

#define CUBLAS_CONSTANTS(X) X(CUBLAS_OP_N, 0) X(CUBLAS_STATUS_ALLOC_FAILED, 3)
#define CUBLAS_GEMM(T) (cublasHandle_t, unsigned, unsigned, int, int, int, const T *, const T *, int, \
                        const T *, int, const T *, T *, int)
#define CUBLAS_FUNCTIONS(X) \
    X(create, cublasCreate_v2, unsigned, (cublasHandle_t *)) \
    X(destroy, cublasDestroy_v2, unsigned, (cublasHandle_t)) \
    X(set_stream, cublasSetStream_v2, unsigned, (cublasHandle_t, CUstream)) \
    X(sgemm, cublasSgemm_v2, unsigned, CUBLAS_GEMM(float)) \
    X(dgemm, cublasDgemm_v2, unsigned, CUBLAS_GEMM(double))
// clang-format on

#endif
