/* Matrix products (GEMM) by each backend's BLAS library, which is loaded at its first use. */
#include "base/types.h"
#include "device/backend.h"
#include "device/blas_api.h"

enum {
    CBLAS_CONSTANTS(DECLARE_CONSTANT) CLBLAST_CONSTANTS(DECLARE_CONSTANT) CUBLAS_CONSTANTS(DECLARE_CONSTANT)
};

static struct { CBLAS_FUNCTIONS(DECLARE_FUNCTION) } cblas;
static struct { CLBLAST_FUNCTIONS(DECLARE_FUNCTION) } clblast;
static struct { CUBLAS_FUNCTIONS(DECLARE_FUNCTION) } cublas;

static struct library cblas_library =
    LIBRARY("OpenBLAS", CBLAS_FUNCTIONS, cblas, "libopenblas.so.0", "libcblas.so.3", "libblas.so.3");
static struct library clblast_library =
    LIBRARY("CLBlast", CLBLAST_FUNCTIONS, clblast, "libclblast.so.1", "libclblast.so");
static struct library cublas_library =
    LIBRARY("cuBLAS", CUBLAS_FUNCTIONS, cublas, "libcublas.so.12", "libcublas.so.13", "libcublas.so",
            "/usr/local/cuda/lib64/libcublas.so");

static void run_on_host(void *argument) {
    const struct matmul *p = argument;
    int m = (int)p->m, n = (int)p->n, k = (int)p->k;
    void *a = memory_pointer(p->a), *b = memory_pointer(p->b), *c = memory_pointer(p->c);
    if (p->dtype == GSYNC_F32)
        cblas.sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, m, n, k, 1, a, k, b, n, 0, c, n);
    else cblas.dgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, m, n, k, 1, a, k, b, n, 0, c, n);
}

gsync_status host_matmul(gsync_device *device, gsync_queue *queue, const struct matmul *matmul) {
    (void)device;
    TRY(library_load(&cblas_library));
    return host_enqueue(queue, run_on_host, matmul, sizeof *matmul);
}

gsync_status opencl_matmul(gsync_device *device, gsync_queue *queue, const struct matmul *matmul) {
    static pthread_mutex_t call_lock =
        PTHREAD_MUTEX_INITIALIZER; /* CLBlast's first calls race to fill its tables */
    TRY(library_load(&clblast_library));
    device->blas = &clblast;
    const struct matmul *p = matmul;
    size_t size = dtype_size(p->dtype);
    cl_command_queue native = (cl_command_queue)queue;
    TRY(device->backend->zero(queue, p->c,
                              p->m * p->n * size)); /* CLBlast may compute 0 * c, and c may hold NaN */
#define GEMM(function)                                                                                     \
    function(CLBlastLayoutRowMajor, CLBlastTransposeNo, CLBlastTransposeNo, p->m, p->n, p->k, 1,           \
             p->a.handle, p->a.offset / size, p->k, p->b.handle, p->b.offset / size, p->n, 0, p->c.handle, \
             p->c.offset / size, p->n, &native, NULL)
    pthread_mutex_lock(&call_lock);
    int code = p->dtype == GSYNC_F32 ? GEMM(clblast.sgemm) : GEMM(clblast.dgemm);
    pthread_mutex_unlock(&call_lock);
    return code == 0 ? GSYNC_OK : FAIL(GSYNC_ERR_DEVICE, "CLBlast failed with status %d", code);
}

/* CLBlast's cache of programs would otherwise keep the context alive. */
void opencl_blas_close(gsync_device *device) {
    (void)device;
    clblast.clear_cache();
}

static gsync_status check_cublas(unsigned code) {
    if (code == CUBLAS_STATUS_ALLOC_FAILED) return FAIL_MEMORY("cuBLAS");
    return code == 0 ? GSYNC_OK : FAIL(GSYNC_ERR_DEVICE, "cuBLAS failed with status %u", code);
}

/* cuBLAS is column-major, so it sees each matrix transposed. We therefore ask it for c' = b' a'. */
gsync_status cuda_matmul(gsync_device *device, gsync_queue *queue, const struct matmul *matmul) {
    TRY(library_load(&cublas_library));
    cublasHandle_t handle = device->blas;
    if (!handle) TRY(check_cublas(cublas.create(&handle)));
    device->blas = handle;
    TRY(check_cublas(cublas.set_stream(handle, (CUstream)queue)));
    int m = (int)matmul->m, n = (int)matmul->n, k = (int)matmul->k;
    void *a = memory_pointer(matmul->a), *b = memory_pointer(matmul->b), *c = memory_pointer(matmul->c);
    if (matmul->dtype == GSYNC_F32)
        return check_cublas(cublas.sgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, m, k, &(float){1}, b, n, a, k,
                                         &(float){0}, c, n));
    return check_cublas(cublas.dgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, m, k, &(double){1}, b, n, a, k,
                                     &(double){0}, c, n));
}

void cuda_blas_close(gsync_device *device) { cublas.destroy(device->blas); }
