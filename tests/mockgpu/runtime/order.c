/* Checks the order between streams, with vector clocks.
 *
 * Work is done when it is launched, so a race never changes a value here. It is found instead: two
 * accesses race if they share a byte, one of them writes, and no chain of waits leads from the
 * first to the second. Each stream logs its accesses until the host has waited for them. All host
 * threads count as one, and no stream waits for the default stream unless it is told to. */
#include "mock.h"

/* Rows of `width` bytes, `pitch` bytes apart, that fill `start..end`. Dense bytes have no pitch. */
typedef struct {
  uintptr_t start, end;
  size_t pitch, width;
} Bytes;

typedef struct {
  Bytes bytes;
  const char *op;
  uint64_t step;
  bool writes;
} Access;

typedef struct {
  cudaStream_t handle;
  Clock clock;
  Access *log;
  size_t n_accesses, room;
} Stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream streams[MAX_STREAMS];
static int n_streams = 1;
static Clock host;
static char races[16384];

static void join(Clock *clock, const Clock *other) {
  for (int i = 0; i < n_streams; i++)
    if (clock->steps[i] < other->steps[i]) clock->steps[i] = other->steps[i];
}

/* The stream, about to be given work. That work follows all that the host has waited for. */
static Stream *submit_to(cudaStream_t handle) {
  if (handle == cudaStreamLegacy) handle = NULL;
  Stream *stream = streams;
  while (stream < streams + n_streams && stream->handle != handle) stream++;
  if (stream == streams + n_streams) {
    if (n_streams++ == MAX_STREAMS) abort();
    stream->handle = handle;
  }
  join(&stream->clock, &host);
  return stream;
}

static bool overlap(Bytes a, Bytes b) {
  if (a.start > b.start) return overlap(b, a);
  if (b.start >= a.end) return false;
  if (!a.pitch || a.pitch != b.pitch) return true;
  size_t column = (b.start - a.start) % a.pitch;
  return column < a.width || column + b.width > a.pitch;
}

static void report(const Stream *first, const Access *earlier, const Stream *second,
                   const Access *later) {
  char line[512];
  snprintf(line, sizeof line, "%s %s on stream %#lx what %s %s on stream %#lx, with no wait\n",
           later->op, later->writes ? "writes" : "reads", (uintptr_t)second->handle, earlier->op,
           earlier->writes ? "writes" : "reads", (uintptr_t)first->handle);
  if (!strstr(races, line) && strlen(races) + strlen(line) < sizeof races) strcat(races, line);
}

static void check(const Stream *stream, const Access *access) {
  for (int i = 0; i < n_streams; i++) {
    for (size_t n = streams[i].n_accesses; n; n--) {
      const Access *earlier = &streams[i].log[n - 1];
      if (earlier->step <= stream->clock.steps[i]) break;
      if ((earlier->writes || access->writes) && overlap(earlier->bytes, access->bytes)) {
        report(&streams[i], earlier, stream, access);
        break;
      }
    }
  }
}

/* `op` must outlive the process's last access. */
void mock_access(cudaStream_t handle, const char *op, uintptr_t start, size_t size, size_t pitch,
                 size_t width, bool writes) {
  if (!size) return;
  pthread_mutex_lock(&lock);
  Stream *stream = submit_to(handle);
  uint64_t step = ++stream->clock.steps[stream - streams];
  Access access = {{start, start + size, pitch, width}, op, step, writes};
  check(stream, &access);
  stream->log = grown(stream->log, stream->n_accesses, &stream->room, sizeof access);
  stream->log[stream->n_accesses++] = access;
  pthread_mutex_unlock(&lock);
}

void order_access(cudaStream_t stream, const char *op, const void *start, size_t size,
                  bool writes) {
  mock_access(stream, op, (uintptr_t)start, size, 0, 0, writes);
}

void order_record(cudaStream_t handle, Clock *now) {
  pthread_mutex_lock(&lock);
  *now = submit_to(handle)->clock;
  pthread_mutex_unlock(&lock);
}

void order_stream_after(cudaStream_t handle, const Clock *moment) {
  pthread_mutex_lock(&lock);
  join(&submit_to(handle)->clock, moment);
  pthread_mutex_unlock(&lock);
}

static void forget_what_the_host_has_seen(void) {
  for (int i = 0; i < n_streams; i++) {
    Stream *stream = &streams[i];
    size_t seen = 0;
    while (seen < stream->n_accesses && stream->log[seen].step <= host.steps[i]) seen++;
    stream->n_accesses -= seen;
    if (seen) memmove(stream->log, stream->log + seen, stream->n_accesses * sizeof(Access));
  }
}

void order_host_after(const Clock *moment) {
  pthread_mutex_lock(&lock);
  join(&host, moment);
  forget_what_the_host_has_seen();
  pthread_mutex_unlock(&lock);
}

void order_host_after_all(void) {
  pthread_mutex_lock(&lock);
  for (int i = 0; i < n_streams; i++) join(&host, &streams[i].clock);
  forget_what_the_host_has_seen();
  pthread_mutex_unlock(&lock);
}

bool order_host_is_after(const Clock *moment) {
  bool is_after = true;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < n_streams; i++) is_after &= host.steps[i] >= moment->steps[i];
  pthread_mutex_unlock(&lock);
  return is_after;
}

/* The races since the last call, one on each line. The text lasts until the next call. */
const char *mock_take_races(void) {
  static char taken[sizeof races];
  pthread_mutex_lock(&lock);
  strcpy(taken, races);
  races[0] = '\0';
  pthread_mutex_unlock(&lock);
  return taken;
}
