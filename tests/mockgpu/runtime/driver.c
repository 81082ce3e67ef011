/* The driver's calls behind expandable segments, and NVML. `run` gives this library their names. */
#include "mock.h"

static CUresult succeed(void) { return CUDA_SUCCESS; }
static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

static CUresult address_reserve(void **out, size_t size) {
  *out = reserve_addresses(size);
  return CUDA_SUCCESS;
}

static CUresult address_free(void *start, size_t size) {
  release_addresses(start, size);
  return CUDA_SUCCESS;
}

/* A handle to physical memory is a pointer to its size. */
static CUresult memory_create(size_t **handle, size_t size) {
  if (!charge(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (!(*handle = malloc(sizeof size))) abort();
  **handle = size;
  return CUDA_SUCCESS;
}

static CUresult memory_release(size_t *handle) {
  refund(*handle);
  free(handle);
  return CUDA_SUCCESS;
}

/* Contents outlive neither a mapping nor its removal. */
static CUresult remap(void *start, size_t size) {
  make_dirty(start, size);
  return CUDA_SUCCESS;
}

static CUresult granularity(size_t *out) {
  *out = PAGE;
  return CUDA_SUCCESS;
}

static CUresult zero(int *out) {
  *out = 0;
  return CUDA_SUCCESS;
}

static CUresult error_string(CUresult error, const char **out) {
  *out = "mock driver error";
  return CUDA_SUCCESS;
}

static const struct {
  const char *name;
  void *function;
} ENTRY_POINTS[] = {
    {"cuDeviceGet", zero},
    {"cuDeviceGetAttribute", zero},
    {"cuGetErrorString", error_string},
    {"cuMemAddressFree", address_free},
    {"cuMemAddressReserve", address_reserve},
    {"cuMemCreate", memory_create},
    {"cuMemGetAllocationGranularity", granularity},
    {"cuMemMap", remap},
    {"cuMemRelease", memory_release},
    {"cuMemSetAccess", succeed},
    {"cuMemUnmap", remap},
};

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  COUNT(driver_calls);
  *out = unsupported;
  for (size_t i = 0; i < LENGTH(ENTRY_POINTS); i++)
    if (!strcmp(name, ENTRY_POINTS[i].name)) *out = ENTRY_POINTS[i].function;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

static char handle;

CUresult cuCtxGetCurrent(CUcontext *out) {
  *out = (CUcontext)&handle;
  return CUDA_SUCCESS;
}

SUCCEEDS(nvmlInit_v2)

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **out) {
  *out = &handle;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) {
  *count = 0;
  return 0;
}

#define NVML_UNSUPPORTED(name) \
  int name(void) { return 3; }

NVML_UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
NVML_UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
NVML_UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
NVML_UNSUPPORTED(nvmlSystemGetCudaDriverVersion_v2)
