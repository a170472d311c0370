// The stand-in as libcuda. Only freeing waits for a whole device.
#include <stdint.h>
#include <unistd.h>

#include "standin.h"

enum { DMA_BUF = 1, HAS_DMA_BUF = 124, INVALID_CONTEXT = 201 };
enum { CONTEXT = 1, MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9, RANGE_START = 11, RANGE_SIZE = 12 };
enum { TYPE_HOST = 1, TYPE_DEVICE = 2, TYPE_UNIFIED = 4 };

#define IN_CONTEXT(...) return *standin_current() < 0 ? INVALID_CONTEXT : (__VA_ARGS__)

// A context is its GPU's number plus one. recore never nests its pushes.
static _Thread_local int previous;

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : standin_gpus() ? SUCCESS : NO_DEVICE; }
int cuGetErrorName(int status, const char** name) { return *name = status ? "STANDIN_ERROR" : "", SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = standin_gpus(), SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, SUCCESS; }
int cuCtxGetCurrent(intptr_t* context) { return *context = *standin_current() + 1, SUCCESS; }
int cuCtxGetDevice(int* device) { IN_CONTEXT(*device = *standin_current(), SUCCESS); }

int cuCtxPushCurrent_v2(intptr_t context) {
  previous = *standin_current(), *standin_current() = (int)context - 1;
  return SUCCESS;
}

int cuCtxPopCurrent_v2(intptr_t* context) {
  IN_CONTEXT(cuCtxGetCurrent(context), *standin_current() = previous, SUCCESS);
}

int cuPointerGetAttributes(unsigned count, const int* names, void** values, const void* address) {
  void* start = NULL;
  size_t bytes = 0;
  const int owner = standin_locate(address, &start, &bytes), is_managed = standin_is_managed(address);
  for (unsigned at = 0; at < count; ++at) {
    switch (names[at]) {
      case CONTEXT:
        *(intptr_t*)values[at] = owner >= 0 ? owner + 1 : 0;
        break;
      case MEMORY_TYPE:
        *(int*)values[at] = owner >= 0 || is_managed ? TYPE_DEVICE : owner == PINNED ? TYPE_HOST : 0;
        break;
      case IS_MANAGED:
        *(int*)values[at] = is_managed;
        break;
      case DEVICE_ORDINAL:
        *(int*)values[at] = owner == PINNED ? 0 : owner;
        break;
      case RANGE_START:
        *(void**)values[at] = start;
        break;
      case RANGE_SIZE:
        *(size_t*)values[at] = bytes;
        break;
      default:
        return INVALID_VALUE;
    }
  }
  return SUCCESS;
}

int cuMemHostAlloc(void** start, size_t bytes, unsigned flags) {
  IN_CONTEXT((*start = standin_allocate(PINNED, bytes)) ? SUCCESS : OUT_OF_MEMORY);
}

int cuMemAlloc_v2(void** start, size_t bytes) {
  IN_CONTEXT((*start = standin_allocate(*standin_current(), bytes)) ? SUCCESS : OUT_OF_MEMORY);
}

int cuMemFree_v2(void* start) { IN_CONTEXT(standin_free(start), SUCCESS); }

int cuStreamCreate(Stream** stream, unsigned flags) { IN_CONTEXT(*stream = standin_new_stream(), SUCCESS); }
int cuStreamDestroy_v2(Stream* stream) { IN_CONTEXT(SUCCESS); }
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  IN_CONTEXT(standin_precede(event, stream), SUCCESS);
}
int cuStreamIsCapturing(Stream* stream, int* is) { IN_CONTEXT(*is = standin_is_capturing(stream), SUCCESS); }
int cuStreamSynchronize(Stream* stream) { IN_CONTEXT(standin_run(stream), standin_may_wait()); }
int cuEventCreate(Event** event, unsigned flags) { IN_CONTEXT(*event = standin_new_event(), SUCCESS); }
int cuEventDestroy_v2(Event* event) { IN_CONTEXT(standin_free_event(event), SUCCESS); }
int cuEventRecord(Event* event, Stream* stream) { IN_CONTEXT(standin_record(event, stream), SUCCESS); }
int cuEventQuery(Event* event) { IN_CONTEXT(standin_is_reached(event) ? SUCCESS : NOT_READY); }
int cuEventSynchronize(Event* event) { IN_CONTEXT(standin_wait(event), standin_may_wait()); }
int cuThreadExchangeStreamCaptureMode(int* mode) { return standin_exchange_capture_mode(mode); }

int cuMemcpyAsync(char* to, const char* from, size_t bytes, Stream* stream) {
  IN_CONTEXT(standin_copy(to, from, bytes, 1, bytes, stream));
}

int cuModuleLoadData(const char** module, const char* text) { IN_CONTEXT(*module = text, SUCCESS); }

int cuModuleGetFunction(const Kernel** kernel, const char* module, const char* name) {
  IN_CONTEXT(standin_find_kernel(kernel, module, name));
}

int cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   Stream* stream, void** arguments, void** extra) {
  IN_CONTEXT(standin_launch(kernel, blocks, blocks_y, threads, *arguments, stream));
}

// CUDA_MEMCPY2D is two of these, and then the width and the height.
typedef struct {
  size_t x, y;
  int type;
  char *host, *device, *array;
  size_t pitch;
} Side;

typedef struct {
  Side from, to;
  size_t width, rows;
} Copy2D;

int cuMemcpy2DAsync_v2(const Copy2D* it, Stream* stream) {
  if (it->from.type != TYPE_UNIFIED || it->to.type != TYPE_UNIFIED || it->from.pitch != it->to.pitch)
    return INVALID_VALUE;
  IN_CONTEXT(standin_copy(it->to.device, it->from.device, it->width, it->rows, it->to.pitch, stream));
}

// Only the first GPU has dma-buf.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return attribute == HAS_DMA_BUF ? *value = device == 0, SUCCESS : INVALID_VALUE;
}

int cuMemGetHandleForAddressRange(int* file, const char* start, size_t bytes, int kind, uint64_t flags) {
  if (kind != DMA_BUF || ((uintptr_t)start | bytes) % sysconf(_SC_PAGESIZE)) return INVALID_VALUE;
  IN_CONTEXT(standin_export(file, start, bytes));
}
