#define _GNU_SOURCE
#include "standin.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OWNERS = 3, MAX_ALLOCATIONS = 4096, GRAIN = 512, RELAXED = 2, CAPTURE_UNSUPPORTED = 900 };
static const size_t ARENA = (size_t)1 << 30;

typedef struct {
  char *start, *content;
  size_t bytes;
  int owner;
  bool is_managed;
} Allocation;

typedef struct {
  char* to;
  const char* from;
  size_t bytes;
  Launch launch;  // In its place, if that has a kernel.
} Copy;

struct Stream {
  Copy* copies;
  size_t queued, done, room;
  bool held, capturing;
};

struct Event {
  Stream* stream;
  size_t place;
};

Counts standin_counts;
static Allocation allocations[MAX_ALLOCATIONS];
static size_t allocation_count;
static Stream default_stream;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_cond_t let_go = PTHREAD_COND_INITIALIZER;

static void unlock(int* unused) { (void)unused, pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)

int standin_gpus(void) { return getenv("STANDIN_GPUS") ? atoi(getenv("STANDIN_GPUS")) : 2; }

int* standin_current(void) {
  static _Thread_local int current = -1;
  return &current;
}

void* standin_allocate(int owner, size_t bytes) {
  LOCKED;
  static char* arenas[OWNERS];
  static size_t used[OWNERS];
  const int at = owner - PINNED, access = owner == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE;
  if (!arenas[at]) arenas[at] = mmap(NULL, ARENA, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (bytes > ARENA - used[at] || allocation_count == MAX_ALLOCATIONS) return NULL;
  char *start = arenas[at] + used[at], *content = owner == PINNED ? start : malloc(bytes);
  used[at] += (bytes + GRAIN - 1) / GRAIN * GRAIN;
  if (owner == PINNED) standin_counts.pinned_bytes += bytes;
  allocations[allocation_count++] = (Allocation){start, memset(content, 0xEE, bytes), bytes, owner, false};
  return start;
}

void* standin_allocate_managed(size_t bytes) {
  LOCKED;
  void* start = standin_allocate(PINNED, bytes);
  if (start) allocations[allocation_count - 1].is_managed = true;
  return start;
}

static const Allocation* find(const char* address) {
  for (const Allocation* it = allocations; it < allocations + allocation_count; ++it)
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

static char* content(const char* address) {
  const Allocation* found = find(address);
  return found ? found->content + (address - found->start) : (char*)address;
}

static Stream* named(Stream* stream) { return stream ? stream : &default_stream; }

Stream* standin_new_stream(void) { return calloc(1, sizeof(Stream)); }

void standin_queue(void* to, const void* from, size_t bytes, Stream* stream) {
  LOCKED;
  stream = named(stream);
  if (stream->queued == stream->room) {
    stream->room = 2 * stream->room + 64;
    stream->copies = realloc(stream->copies, stream->room * sizeof(Copy));
  }
  stream->copies[stream->queued++] = (Copy){content(to), content(from), bytes};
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

void standin_launch(Launch launch, Stream* stream) {
  LOCKED;
  ++standin_counts.launches;
  standin_queue(NULL, NULL, 0, stream);
  named(stream)->copies[named(stream)->queued - 1].launch = launch;
}

size_t standin_content(size_t address, size_t bytes) {
  if (!is_reachable((char*)address, bytes)) abort();
  return (size_t)content((char*)address);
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

bool standin_is_reached(Event* event) {
  LOCKED;
  return !event->stream || event->stream->done >= event->place;
}

void standin_wait(Event* event) {
  LOCKED;
  Stream* stream = event->stream;
  while (!standin_is_reached(event) && stream->held) pthread_cond_wait(&let_go, &mutex);
  if (standin_is_reached(event)) return;
  standin_counts.overlaps += stream->queued > event->place;
  for (; stream->done < event->place; ++stream->done) {
    const Copy copy = stream->copies[stream->done];
    copy.launch.kernel ? copy.launch.kernel(&copy.launch) : (void)memcpy(copy.to, copy.from, copy.bytes);
  }
}

void standin_run(Stream* stream) {
  Event end;
  standin_record(&end, stream);
  standin_wait(&end);
}
