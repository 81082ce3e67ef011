/* Kernels and cuBLAS. A launch is counted and does nothing: values come from values.cpp. */
#include "mock.h"

long launches;
/* This thread is in the host code of an op whose results the CPU will compute. */
__thread bool is_dry;
static long lost_launches;

long mock_launches(void) { return launches; }
/* Launches whose results nobody computed, although the device has values. */
long mock_lost_launches(void) { return lost_launches; }
void mock_dry(bool dry) { is_dry = dry; }
bool mock_is_dry(void) { return is_dry; }
void mock_count_launch(void) { COUNT(launches); }

static int launch(void) {
  COUNT(launches);
  if (has_values && !is_dry) COUNT(lost_launches);
  return 0;
}

#define LAUNCHES(name) \
  int name(void) { return launch(); }

/* Kernels */

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  return launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments) {
  return launch();
}

LAUNCHES(__cudaLaunchKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)

int __cudaGetKernel(const void **out, const void *kernel) {
  *out = kernel;
  return 0;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) {
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *kernel) {
  *out = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel,
                                                          int threads, size_t shared) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

/* cuBLAS and cuBLASLt */

#define CREATES(name)         \
  int name(void **handle) {   \
    static char object[4096]; \
    *handle = object;         \
    return 0;                 \
  }

CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

#define PRODUCTS(type)                       \
  LAUNCHES(cublas##type##gemm_v2)            \
  LAUNCHES(cublas##type##gemmStridedBatched) \
  LAUNCHES(cublas##type##gemv_v2)

PRODUCTS(S)
PRODUCTS(D)
PRODUCTS(C)
PRODUCTS(Z)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasCdotc_v2)
LAUNCHES(cublasCdotu_v2)
LAUNCHES(cublasZdotc_v2)
LAUNCHES(cublasZdotu_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *found) {
  *found = 1;
  return 0;
}
