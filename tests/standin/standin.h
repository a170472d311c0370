// A stand-in for a GPU, behind the names of the vendors' libraries. It is the slowest GPU that they allow:
// nothing that is queued runs before something waits for it, and then only what that wait needs. So streams run out
// of order with one another. The host faults if it touches device memory.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// The statuses that CUDA and HIP share.
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_READY = 600, FAILED = 719 };

// The owners of memory, besides the GPUs 0 and up.
enum { PAGEABLE = -2, PINNED = -1 };

typedef struct Stream Stream;
typedef struct Event Event;

typedef struct {
  size_t copies, bytes;  // That the library under test has queued.
  size_t pinned_bytes, events, launches;
  size_t overlaps;      // Waits that left a later copy on their stream, which could run while the host works.
  size_t failing_copy;  // If set, the copy that would bring `copies` to this fails.
  size_t device_bytes, device_limit;  // If that is set, an allocation that would pass it fails.
  size_t eagerness;  // The chance in 100, at each launch, that some stream runs all that it has.
  // Faults to plant, which a test must notice: streams do not wait for one another, and downloads are lost.
  size_t ignores_waits, loses_downloads;
} StandinCounts;

extern StandinCounts standin_counts;

// STANDIN_GPUS, or else 2.
int standin_gpus(void);

// Allocations of one owner lie end to end if their sizes are multiples of 512.
void* standin_allocate(int owner, size_t bytes);
// It waits for all streams.
void standin_free(void* start);
int standin_locate(const void* address, void** start, size_t* bytes);
// Memory of GPU 0 that the host can touch too. To `standin_locate` it is pinned.
void* standin_allocate_managed(size_t bytes);
bool standin_is_managed(const void* address);

// Null is the default stream.
Stream* standin_new_stream(void);
// Queues a copy between any memory, as the caller's own kernel.
void standin_queue(void* to, const void* from, size_t bytes, Stream* stream);
void standin_run(Stream* stream);
// Waits for a held stream block until it is let go.
void standin_hold(Stream* stream, bool held);
void standin_capture(Stream* stream, bool capturing);

// The thread's current GPU, or -1.
int* standin_current(void);

// How often this thread has waited for work that had yet to run.
size_t standin_waits(void);

// It decides the order of threads and streams.
void standin_seed(unsigned seed);
unsigned standin_random(void);

// One of the library's own, compiled for the host. Each takes one argument.
typedef struct {
  const char* name;
  size_t argument_bytes;
  void (*run_thread)(const void* argument);
  // How many threads wait for one another: a warp's, a block's, or 1.
  unsigned together;
} Kernel;

// What the vendors' functions are made of.
int standin_find_kernel(const Kernel** kernel, const char* module, const char* name);
int standin_launch(const Kernel* kernel, unsigned blocks, unsigned rows, unsigned threads, const void* argument,
                   Stream* stream);
void standin_run_kernel(const Kernel* kernel, unsigned blocks, unsigned rows, unsigned threads, const void* argument);
int standin_copy(char* to, const char* from, size_t width, size_t rows, size_t pitch, Stream* stream);
// The file is empty, and as long as the range.
int standin_export(int* file, const char* start, size_t bytes);
bool standin_is_capturing(Stream* stream);
int standin_exchange_capture_mode(int* mode);
// SUCCESS, unless any stream is being captured and the thread's mode is not relaxed.
int standin_may_wait(void);
Event* standin_new_event(void);
void standin_free_event(Event* event);
void standin_record(Event* event, Stream* stream);
void standin_precede(Event* event, Stream* stream);
bool standin_is_reached(Event* event);
void standin_wait(Event* event);

#ifdef __cplusplus
}
#endif
