#define _GNU_SOURCE
#include "standin.h"

#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OWNERS = 3, MAX_ALLOCATIONS = 4096, GRAIN = 512, RELAXED = 2, CAPTURE_UNSUPPORTED = 900 };
static const size_t ARENA = (size_t)16 << 30;

#ifdef __SANITIZE_ADDRESS__
static const size_t GAP = 4096;
#else
static const size_t GAP = 0;
#endif

typedef struct {
  char* start;
  size_t bytes;
  int owner;
  bool is_managed;
} Allocation;

struct Event {
  Stream* stream;
  size_t place;
};

// A launch if it has a kernel, a wait if it has an event, and otherwise a copy.
typedef struct {
  char* to;
  const char* from;
  size_t bytes;
  Event event;
  const Kernel* kernel;
  unsigned blocks, rows, threads;
  void* argument;
} Work;

struct Stream {
  Work* work;
  size_t queued, done, room;
  bool held, capturing;
  Stream* next;
};

StandinCounts standin_counts;
static Allocation allocations[MAX_ALLOCATIONS];
static size_t allocation_count;
static char* arenas[OWNERS];
static size_t used[OWNERS];
// The first of them all.
static Stream default_stream;
static _Thread_local size_t waits;
static unsigned random_state;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_cond_t let_go = PTHREAD_COND_INITIALIZER;

static void unlock(int* unused) { (void)unused, pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)

int standin_gpus(void) { return getenv("STANDIN_GPUS") ? atoi(getenv("STANDIN_GPUS")) : 2; }

int* standin_current(void) {
  static _Thread_local int current = -1;
  return &current;
}

size_t standin_waits(void) { return waits; }
void standin_seed(unsigned seed) { random_state = seed; }
unsigned standin_random(void) { return rand_r(&random_state); }

// Device memory can be touched only between two calls of this.
static void expose_device(bool is_exposed) {
  static int depth;
  if (is_exposed ? depth++ : --depth) return;
  for (int at = 1; at < OWNERS; ++at)
    mprotect(arenas[at], used[at], is_exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void* standin_allocate(int owner, size_t bytes) {
  LOCKED;
  const int at = owner - PINNED, access = owner == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE;
  if (!arenas[at]) arenas[at] = mmap(NULL, ARENA, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  const size_t limit = owner == PINNED ? 0 : standin_counts.device_limit;
  if (bytes > ARENA - used[at] || allocation_count == MAX_ALLOCATIONS) return NULL;
  if (limit && standin_counts.device_bytes + bytes > limit) return NULL;
  char* start = arenas[at] + used[at];
  const size_t padded = (bytes + GRAIN - 1) / GRAIN * GRAIN + GAP;
  used[at] += padded;
  *(owner == PINNED ? &standin_counts.pinned_bytes : &standin_counts.device_bytes) += bytes;
  allocations[allocation_count++] = (Allocation){start, bytes, owner, false};
  ASAN_UNPOISON_MEMORY_REGION(start, bytes);
  expose_device(true), memset(start, 0xEE, bytes), expose_device(false);
  ASAN_POISON_MEMORY_REGION(start + bytes, padded - bytes);
  return start;
}

void* standin_allocate_managed(size_t bytes) {
  LOCKED;
  void* start = standin_allocate(PINNED, bytes);
  if (start) allocations[allocation_count - 1].is_managed = true;
  return start;
}

static Allocation* find(const char* address) {
  for (Allocation* it = allocations; it < allocations + allocation_count; ++it)
    if (it->start <= address && address < it->start + it->bytes) return it;
  return NULL;
}

int standin_locate(const void* address, void** start, size_t* bytes) {
  LOCKED;
  const Allocation* found = find(address);
  if (!found) return PAGEABLE;
  *start = found->start, *bytes = found->bytes;
  return found->owner;
}

bool standin_is_managed(const void* address) {
  LOCKED;
  return find(address) && find(address)->is_managed;
}

static Stream* named(Stream* stream) { return stream ? stream : &default_stream; }

Stream* standin_new_stream(void) {
  LOCKED;
  Stream* stream = calloc(1, sizeof(Stream));
  stream->next = default_stream.next;
  return default_stream.next = stream;
}

static void queue(Work work, Stream* stream) {
  stream = named(stream);
  if (stream->queued == stream->room) {
    stream->room = 2 * stream->room + 64;
    stream->work = realloc(stream->work, stream->room * sizeof(Work));
  }
  stream->work[stream->queued++] = work;
}

// Runs the stream up to the event. Another thread may run some of it while this one waits for a held stream.
static void reach(Event event) {
  for (Stream* stream = event.stream; !standin_is_reached(&event);) {
    Work work = stream->work[stream->done];
    if (stream->held) {
      pthread_cond_wait(&let_go, &mutex);
    } else if (!standin_is_reached(&work.event)) {
      reach(work.event);
    } else {
      expose_device(true);
      for (; stream->done < event.place; ++stream->done) {
        work = stream->work[stream->done];
        if (!standin_is_reached(&work.event)) break;
        if (work.kernel) standin_run_kernel(work.kernel, work.blocks, work.rows, work.threads, work.argument);
        if (work.bytes) memcpy(work.to, work.from, work.bytes);
        free(work.argument);
      }
      expose_device(false);
    }
  }
}

void standin_free(void* start) {
  LOCKED;
  for (Stream* it = &default_stream; it; it = it->next)
    waits += it->done < it->queued, reach((Event){it, it->queued});
  Allocation* found = find(start);
  ASAN_POISON_MEMORY_REGION(start, found->bytes);
  standin_counts.device_bytes -= found->bytes;
  const int owner = found->owner;
  *found = allocations[--allocation_count];
  // Protecting a GPU's memory takes the longer the more of it has been used, so an empty one starts again.
  for (size_t at = 0; at < allocation_count; ++at)
    if (allocations[at].owner == owner) return;
  used[owner - PINNED] = 0;
}

void standin_queue(void* to, const void* from, size_t bytes, Stream* stream) {
  LOCKED;
  queue((Work){to, from, bytes}, stream);
}

// A real driver refuses a range that leaves its allocation. It takes pageable memory, but then blocks.
static bool is_reachable(const char* start, size_t bytes) {
  const Allocation* found = find(start);
  return found && start + bytes <= found->start + found->bytes;
}

int standin_copy(char* to, const char* from, size_t width, size_t rows, size_t pitch, Stream* stream) {
  LOCKED;
  const size_t span = (rows - 1) * pitch + width;
  if (width > pitch || !is_reachable(to, span) || !is_reachable(from, span)) return INVALID_VALUE;
  if (++standin_counts.copies == standin_counts.failing_copy) return FAILED;
  standin_counts.bytes += rows * width;
  for (size_t row = 0; row < rows; ++row) standin_queue(to + row * pitch, from + row * pitch, width, stream);
  return SUCCESS;
}

int standin_launch(const Kernel* kernel, unsigned blocks, unsigned rows, unsigned threads,
                   const void* argument, Stream* stream) {
  LOCKED;
  if (!blocks || !rows || rows > 65535 || kernel->argument_bytes > 4096) return INVALID_VALUE;
  ++standin_counts.launches;
  void* copy = memcpy(malloc(kernel->argument_bytes), argument, kernel->argument_bytes);
  queue((Work){.kernel = kernel, blocks, rows, threads, copy}, stream);
  if (standin_random() % 100 < standin_counts.eagerness) {
    size_t busy = 0;
    for (Stream* it = &default_stream; it; it = it->next)
      if (it->done < it->queued && standin_random() % ++busy == 0) stream = it;
    reach((Event){stream, stream->queued});
  }
  return SUCCESS;
}

int standin_export(int* file, const char* start, size_t bytes) {
  LOCKED;
  if (!is_reachable(start, bytes)) return INVALID_VALUE;
  return ftruncate(*file = memfd_create("dma-buf", 0), bytes) ? FAILED : SUCCESS;
}

void standin_hold(Stream* stream, bool held) {
  LOCKED;
  named(stream)->held = held;
  pthread_cond_broadcast(&let_go);
}

static _Atomic int captures;
static _Thread_local int capture_mode;

void standin_capture(Stream* stream, bool capturing) {
  named(stream)->capturing = capturing;
  captures += capturing ? 1 : -1;
}

int standin_exchange_capture_mode(int* mode) {
  const int old = capture_mode;
  return capture_mode = *mode, *mode = old, SUCCESS;
}

int standin_may_wait(void) { return captures && capture_mode != RELAXED ? CAPTURE_UNSUPPORTED : SUCCESS; }
bool standin_is_capturing(Stream* stream) { return named(stream)->capturing; }

Event* standin_new_event(void) {
  LOCKED;
  ++standin_counts.events;
  return calloc(1, sizeof(Event));
}

void standin_free_event(Event* event) {
  LOCKED;
  --standin_counts.events;
  free(event);
}

void standin_record(Event* event, Stream* stream) {
  LOCKED;
  *event = (Event){named(stream), named(stream)->queued};
}

void standin_precede(Event* event, Stream* stream) {
  LOCKED;
  if (!standin_counts.ignores_waits && !standin_is_reached(event)) queue((Work){.event = *event}, stream);
}

bool standin_is_reached(Event* event) {
  LOCKED;
  return !event->stream || event->stream->done >= event->place;
}

void standin_wait(Event* event) {
  LOCKED;
  if (standin_is_reached(event)) return;
  ++waits;
  while (!standin_is_reached(event) && event->stream->held) pthread_cond_wait(&let_go, &mutex);
  standin_counts.overlaps += !standin_is_reached(event) && event->stream->queued > event->place;
  reach(*event);
}

void standin_run(Stream* stream) {
  Event end;
  standin_record(&end, stream);
  standin_wait(&end);
}
