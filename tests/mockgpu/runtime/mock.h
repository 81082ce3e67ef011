/* A pretend GPU for LD_PRELOAD: enough of the CUDA runtime for PyTorch's allocator and the host
 * side of its ops. Functions named mock_* are called from Python and values.cpp. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)
#define PAGE (2 * MIB)
#define COUNT(counter) __atomic_add_fetch(&(counter), 1, __ATOMIC_RELAXED)
#define LENGTH(array) (sizeof(array) / sizeof *(array))
/* Defines a function that ignores its arguments and reports success. */
#define SUCCEEDS(name) \
  int name(void) { return 0; }

/* What the files share must not take the place of a symbol in another library. */
#pragma GCC visibility push(hidden)

/* device.c */
extern size_t capacity, overhead;
extern bool has_values, grows_upward;
extern long driver_calls;
cudaError_t fail(cudaError_t error);

/* memory.c */
void *reserve_addresses(size_t size);
void release_addresses(void *start, size_t size);
bool charge(size_t size);
void refund(size_t size);
void make_dirty(void *start, size_t size);

/* launches.c */
extern long launches;
extern __thread bool is_dry;

/* order.c */
#define MAX_STREAMS 256
/* For each stream, how many of its steps are known to come first. */
typedef struct {
  uint64_t steps[MAX_STREAMS];
} Clock;
void order_access(cudaStream_t stream, const char *op, const void *start, size_t size, bool writes);
void order_record(cudaStream_t stream, Clock *now);
void order_stream_after(cudaStream_t stream, const Clock *moment);
void order_host_after(const Clock *moment);
void order_host_after_all(void);
bool order_host_is_after(const Clock *moment);

#pragma GCC visibility pop

/* Returns `items`, with room for one more than `count`. */
static inline void *grown(void *items, size_t count, size_t *room, size_t item_size) {
  if (count < *room) return items;
  *room = *room * 2 + 64;
  items = realloc(items, *room * item_size);
  if (!items) abort();
  return items;
}
