// The stand-in as the part of CUDA's runtime that PyTorch needs to hold and copy tensors. It goes in
// LD_PRELOAD. It has one GPU, and its kernels do nothing.
#include <stdlib.h>
#include <string.h>

#include "standin.h"

static bool is_pageable(const void* address) {
  void* start;
  size_t bytes;
  return standin_locate(address, &start, &bytes) == PAGEABLE;
}

// The start of cudaDeviceProp.
typedef struct {
  char name[256], others[104];
  int major, minor;
} Properties;

int cudaGetDeviceProperties(Properties* found, int device) {
  return *found = (Properties){"stand-in", "", 9, 0}, SUCCESS;
}
int cudaGetDeviceCount(int* count) { return *count = 1, SUCCESS; }
int cudaGetDevice(int* device) { return *device = 0, SUCCESS; }
int cudaSetDevice(int device) { return device ? INVALID_VALUE : SUCCESS; }
int cudaGetLastError(void) { return SUCCESS; }
int cudaThreadExchangeStreamCaptureMode(int* mode) { return SUCCESS; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -1, SUCCESS; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) { return *active = 1, SUCCESS; }
int cudaLaunchKernel(void) { return SUCCESS; }
int __cudaLaunchKernel(void) { return SUCCESS; }

int cudaMalloc(void** start, size_t bytes) {
  return (*start = standin_allocate(0, bytes)) ? SUCCESS : OUT_OF_MEMORY;
}

int cudaHostAlloc(void** start, size_t bytes, unsigned flags) {
  return (*start = standin_allocate(PINNED, bytes)) ? SUCCESS : OUT_OF_MEMORY;
}

// The type is the first field of the attributes.
int cudaPointerGetAttributes(int* type, const void* address) {
  void* start;
  size_t bytes;
  return *type = standin_locate(address, &start, &bytes) - PAGEABLE, SUCCESS;
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, Stream* stream) {
  standin_queue(to, is_pageable(from) ? memcpy(malloc(bytes), from, bytes) : from, bytes, stream);
  if (is_pageable(to)) standin_run(stream);
  return SUCCESS;
}

int cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int priority) {
  return *stream = standin_new_stream(), SUCCESS;
}

int cudaStreamIsCapturing(Stream* stream, int* is) { return *is = 0, SUCCESS; }
int cudaStreamGetCaptureInfo(Stream* stream, int* is) { return *is = 0, SUCCESS; }
int cudaStreamSynchronize(Stream* stream) { return standin_run(stream), SUCCESS; }
int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  return standin_precede(event, stream), SUCCESS;
}
int cudaEventCreateWithFlags(Event** event, unsigned flags) { return *event = standin_new_event(), SUCCESS; }
int cudaEventDestroy(Event* event) { return standin_free_event(event), SUCCESS; }
int cudaEventRecord(Event* event, Stream* stream) { return standin_record(event, stream), SUCCESS; }
int cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}
int cudaEventQuery(Event* event) { return standin_is_reached(event) ? SUCCESS : NOT_READY; }
int cudaEventSynchronize(Event* event) { return standin_wait(event), SUCCESS; }
