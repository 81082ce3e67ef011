/* Device memory, pinned memory and copies. Without values, a device address is only a number. */
#include "mock.h"

#include <sys/mman.h>

typedef struct {
  char *start;
  size_t size;
  bool is_on_host;
} Segment;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Segment *segments;
static size_t n_segments, segment_room, used;
static uintptr_t cursor = 0x400000000000, forced_address;

void mock_next_address(uintptr_t address) { forced_address = address; }
size_t mock_used(void) { return used; }

static size_t available(void) {
  return capacity > overhead + used ? capacity - overhead - used : 0;
}

static size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

bool charge(size_t size) {
  pthread_mutex_lock(&lock);
  bool fits = size <= available();
  if (fits) used += size;
  pthread_mutex_unlock(&lock);
  return fits;
}

void refund(size_t size) {
  pthread_mutex_lock(&lock);
  used -= size;
  pthread_mutex_unlock(&lock);
}

/* Numbers are never reused. */
static uintptr_t next_number(size_t size) {
  pthread_mutex_lock(&lock);
  uintptr_t address = forced_address;
  forced_address = 0;
  if (!address) address = grows_upward ? (cursor += size) - size : (cursor -= size);
  pthread_mutex_unlock(&lock);
  return address;
}

void *reserve_addresses(size_t size) {
  size = whole_pages(size);
  if (!has_values) return (void *)next_number(size);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) abort();
  return start;
}

void release_addresses(void *start, size_t size) {
  if (has_values) munmap(start, whole_pages(size));
}

/* Every float type reads these bytes as NaN, so a value that no kernel wrote shows. */
void make_dirty(void *start, size_t size) {
  if (has_values) memset(start, 0xff, size);
}

static void remember(Segment segment) {
  pthread_mutex_lock(&lock);
  segments = grown(segments, n_segments, &segment_room, sizeof *segments);
  segments[n_segments++] = segment;
  pthread_mutex_unlock(&lock);
}

/* Returns the size of the segment, or 0 if there is none. */
static size_t forget(void *start) {
  size_t size = 0;
  pthread_mutex_lock(&lock);
  for (size_t i = 0; i < n_segments && !size; i++) {
    if (segments[i].start != start) continue;
    size = segments[i].size;
    segments[i] = segments[--n_segments];
  }
  pthread_mutex_unlock(&lock);
  /* A real free waits for the whole device, and the caching allocator relies on that. */
  if (size) order_host_after_all();
  return size;
}

bool mock_is_pinned(const char *address) {
  bool found = false;
  pthread_mutex_lock(&lock);
  for (Segment *it = segments; it < segments + n_segments; it++)
    found |= it->is_on_host && it->start <= address && address < it->start + it->size;
  pthread_mutex_unlock(&lock);
  return found;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
  *out = (struct cudaPointerAttributes){
      .type = mock_is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t size) {
  COUNT(driver_calls);
  size = whole_pages(size);
  if (!charge(size)) return fail(cudaErrorMemoryAllocation);
  *out = reserve_addresses(size);
  make_dirty(*out, size);
  remember((Segment){*out, size, .is_on_host = false});
  return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
  size_t size = forget(start);
  if (size) release_addresses(start, size);
  refund(size);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  COUNT(driver_calls);
  *free = available();
  *total = capacity;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) {
  COUNT(driver_calls);
  *out = getenv("MOCK_CUDA_REFUSE_PINS") ? NULL : calloc(1, size + 1);
  if (!*out) return fail(cudaErrorMemoryAllocation);
  remember((Segment){*out, size + 1, .is_on_host = true});
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) {
  forget(start);
  free(start);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  COUNT(launches);
  if (has_values && !is_dry) {
    if (kind != cudaMemcpyHostToDevice) order_access(stream, "cudaMemcpyAsync", from, size, false);
    if (kind != cudaMemcpyDeviceToHost) order_access(stream, "cudaMemcpyAsync", to, size, true);
    memmove(to, from, size);
  } else if (kind == cudaMemcpyDeviceToHost && size <= PAGE) {
    /* The device reads as zeros. A large target is left untouched, so that it costs no RAM. */
    memset(to, 0, size);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, NULL);
  return kind == cudaMemcpyDeviceToDevice ? cudaSuccess : cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  COUNT(launches);
  if (has_values && !is_dry) {
    order_access(stream, "cudaMemsetAsync", to, size, true);
    memset(to, value, size);
  }
  return cudaSuccess;
}
