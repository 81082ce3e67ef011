/* Streams, events, waits and graph capture. */
#include "mock.h"

#include <time.h>

/* A query that said "done" would order the host after the work, and so hide races that a slower
 * device would show. So work is done only for a loop that has asked this often with no launch in
 * between, or this often in all. */
#define IDLE_POLLS 64
#define ALL_POLLS 20000

typedef struct {
  long idle, all, launches;
} Polls;

struct CUevent_st {
  Clock moment;
  Polls polls;
  struct timespec time;
};

struct CUstream_st {
  Polls polls;
  int priority;
};

static struct CUstream_st default_stream;
static long waits;
static bool events_are_busy, is_capturing;
static unsigned long long capture_id;

long mock_waits(void) { return waits; }
void mock_events_busy(int busy) { events_are_busy = busy; }
bool mock_is_capturing(void) { return is_capturing; }

void mock_capturing(int capturing) {
  is_capturing = capturing;
  capture_id += capturing;
}

static cudaError_t poll_for(const Clock *moment, Polls *polls) {
  if (order_host_is_after(moment)) return cudaSuccess;
  polls->idle = polls->launches == launches ? polls->idle + 1 : 0;
  polls->launches = launches;
  if (polls->idle < IDLE_POLLS && ++polls->all < ALL_POLLS) return cudaErrorNotReady;
  *polls = (Polls){0};
  order_host_after(moment);
  return cudaSuccess;
}

/* Waits for `moment`, or for the whole device if there is none. */
static cudaError_t wait_for(const Clock *moment) {
  if (is_capturing) return fail(cudaErrorStreamCaptureUnsupported);
  COUNT(waits);
  if (moment) order_host_after(moment);
  else order_host_after_all();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for(NULL); }

/* Streams */

static cudaStream_t resolved(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy ? &default_stream : stream;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
  if (!(*out = calloc(1, sizeof **out))) abort();
  (*out)->priority = priority;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  *priority = resolved(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Clock now;
  order_record(stream, &now);
  return wait_for(&now);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Clock now;
  order_record(stream, &now);
  return poll_for(&now, &resolved(stream)->polls);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  order_stream_after(stream, &event->moment);
  return cudaSuccess;
}

/* Events */

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) {
  if (!(*out = calloc(1, sizeof **out))) abort();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  order_record(stream, &event->moment);
  event->polls = (Polls){0};
  clock_gettime(CLOCK_MONOTONIC, &event->time);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return events_are_busy ? cudaErrorNotReady : poll_for(&event->moment, &event->polls);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(&event->moment); }

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = (end->time.tv_sec - start->time.tv_sec) * 1e3 +
        (end->time.tv_nsec - start->time.tv_nsec) / 1e6;
  return cudaSuccess;
}

/* Capture covers all streams at once. Captured work runs, and the graph stays empty. */

static char graph;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  mock_capturing(true);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *out) {
  mock_capturing(false);
  *out = (cudaGraph_t)&graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *out,
                                     const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *n_nodes) {
  if (id) *id = capture_id;
  if (out) *out = (cudaGraph_t)&graph;
  if (n_nodes) *n_nodes = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *n_nodes) {
  /* PyTorch warns of a graph with no nodes. */
  *n_nodes = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph,
                                          unsigned long long flags) {
  *out = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return fail(cudaErrorNotSupported);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  return cudaSuccess;
}
