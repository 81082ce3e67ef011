/* The settings, the device's properties, and errors. */
#include "mock.h"

#include <malloc.h>

size_t capacity, overhead;
bool has_values, grows_upward;
long driver_calls;
static int capability;
static __thread cudaError_t last_error;

typedef struct {
  int multiprocessors, clock_khz, memory_clock_khz, bus_bits, l2_mib, shared_kib;
} Model;
static const Model A100 = {108, 1410000, 1215000, 5120, 40, 164};
static const Model H100 = {132, 1980000, 2619000, 5120, 50, 228};

static const Model *model(void) { return capability >= 90 ? &H100 : &A100; }

static size_t setting(const char *name, size_t otherwise) {
  const char *text = getenv(name);
  return text ? strtoull(text, NULL, 0) : otherwise;
}

__attribute__((constructor)) static void read_settings(void) {
  const char *direction = getenv("MOCK_CUDA_ADDR");
  grows_upward = direction && !strcmp(direction, "up");
  capacity = setting("MOCK_CUDA_BYTES", 8192 * MIB);
  overhead = setting("MOCK_CUDA_OVERHEAD", 0);
  capability = setting("MOCK_CUDA_CC", 80);
  has_values = setting("MOCK_CUDA_VALUES", 0);
  if (has_values) {
    /* Each op computes into a temporary. Fresh pages for each would cost more than the op. */
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, 512 * MIB);
  }
}

void mock_set_capacity(size_t size) { capacity = size; }
long mock_driver_calls(void) { return driver_calls; }

cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

/* Answers a question that starts a real driver. */
static cudaError_t answer(int *out, int value) {
  COUNT(driver_calls);
  *out = value;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int *device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int device) { return answer(&device, 0); }

cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  COUNT(driver_calls);
  *properties = (struct cudaDeviceProp){
      .name = "Mock GPU",
      .totalGlobalMem = capacity,
      .major = capability / 10,
      .minor = capability % 10,
      .warpSize = 32,
      .multiProcessorCount = model()->multiprocessors,
      .memoryBusWidth = model()->bus_bits,
      .l2CacheSize = model()->l2_mib * MIB,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 48 * 1024,
      .sharedMemPerBlockOptin = (model()->shared_kib - 1) * 1024,
      .sharedMemPerMultiprocessor = model()->shared_kib * 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {0x7fffffff, 65535, 65535},
      .unifiedAddressing = 1,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr attribute, int device) {
  struct cudaDeviceProp it;
  cudaGetDeviceProperties(&it, device);
  switch (attribute) {
    case cudaDevAttrClockRate: return answer(out, model()->clock_khz);
    case cudaDevAttrMemoryClockRate: return answer(out, model()->memory_clock_khz);
    case cudaDevAttrGlobalMemoryBusWidth: return answer(out, it.memoryBusWidth);
    case cudaDevAttrMultiProcessorCount: return answer(out, it.multiProcessorCount);
    case cudaDevAttrComputeCapabilityMajor: return answer(out, it.major);
    case cudaDevAttrComputeCapabilityMinor: return answer(out, it.minor);
    case cudaDevAttrMaxGridDimX: return answer(out, it.maxGridSize[0]);
    case cudaDevAttrWarpSize: return answer(out, it.warpSize);
    case cudaDevAttrMaxThreadsPerBlock: return answer(out, it.maxThreadsPerBlock);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return answer(out, it.maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(out, it.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(out, it.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return answer(out, it.sharedMemPerMultiprocessor);
    default: return answer(out, 0);
  }
}
