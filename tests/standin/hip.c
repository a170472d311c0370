// The stand-in as libamdhip64, of the release in STANDIN_HIP or else 6. Release 5 describes memory otherwise.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { HOST_MAPPED = 2, COPY_DEFAULT = 4, HSA_INVALID_ALLOCATION = 0x1003 };

typedef struct {
  int type, device;
  void *on_device, *on_host;
  int is_managed;
  unsigned flags;
} Attributes;

static _Thread_local int last_error;

static int remembered(int status) { return status ? last_error = status : SUCCESS; }
static int release(void) { return getenv("STANDIN_HIP") ? atoi(getenv("STANDIN_HIP")) : 6; }

int hipGetLastError(void) {
  const int status = last_error;
  return last_error = SUCCESS, status;
}

const char* hipGetErrorName(int status) { return "STANDIN_ERROR"; }
int hipRuntimeGetVersion(int* version) { return *version = release() * 10000000, SUCCESS; }
int hipGetDeviceCount(int* count) { return remembered((*count = standin_gpus()) ? SUCCESS : NO_DEVICE); }
int hipGetDevice(int* device) { return *device = *standin_current() < 0 ? 0 : *standin_current(), SUCCESS; }
int hipSetDevice(int device) { return *standin_current() = device, SUCCESS; }

int hipPointerGetAttributes(Attributes* found, const void* address) {
  void* start;
  size_t bytes;
  const int owner = standin_locate(address, &start, &bytes), host = release() < 6 ? 0 : 1;
  if (owner == PAGEABLE && release() < 6) return remembered(INVALID_VALUE);
  *found = (Attributes){.type = owner == PAGEABLE ? 0 : host + (owner >= 0), .device = owner < 0 ? 0 : owner};
  return SUCCESS;
}

int hipMemGetAddressRange(void** start, size_t* bytes, const void* address) {
  return remembered(standin_locate(address, start, bytes) == PAGEABLE ? INVALID_VALUE : SUCCESS);
}

// Kernels write to it, which the host sees at an event only if it is mapped.
int hipHostMalloc(void** start, size_t bytes, unsigned flags) {
  if (!(flags & HOST_MAPPED)) return remembered(INVALID_VALUE);
  return remembered((*start = standin_allocate(PINNED, bytes)) ? SUCCESS : OUT_OF_MEMORY);
}

int hipMalloc(void** start, size_t bytes) {
  int device;
  hipGetDevice(&device);
  return remembered((*start = standin_allocate(device, bytes)) ? SUCCESS : OUT_OF_MEMORY);
}

int hipFree(void* start) { return standin_free(start), SUCCESS; }

int hipStreamCreateWithFlags(Stream** stream, unsigned flags) {
  return *stream = standin_new_stream(), SUCCESS;
}
int hipStreamDestroy(Stream* stream) { return SUCCESS; }
int hipStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  return standin_precede(event, stream), SUCCESS;
}
int hipStreamIsCapturing(Stream* stream, int* is) { return *is = standin_is_capturing(stream), SUCCESS; }
int hipEventCreateWithFlags(Event** event, unsigned flags) { return *event = standin_new_event(), SUCCESS; }
int hipEventDestroy(Event* event) { return standin_free_event(event), SUCCESS; }
int hipEventRecord(Event* event, Stream* stream) { return standin_record(event, stream), SUCCESS; }
int hipEventQuery(Event* event) { return remembered(standin_is_reached(event) ? SUCCESS : NOT_READY); }
int hipEventSynchronize(Event* event) { return standin_wait(event), standin_may_wait(); }
int hipThreadExchangeStreamCaptureMode(int* mode) { return standin_exchange_capture_mode(mode); }

int hipMemcpy2DAsync(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t width,
                     size_t rows, int kind, Stream* stream) {
  if (kind != COPY_DEFAULT || to_pitch != from_pitch) return remembered(INVALID_VALUE);
  return remembered(standin_copy(to, from, width, rows, to_pitch, stream));
}

int hipMemcpyAsync(char* to, const char* from, size_t bytes, int kind, Stream* stream) {
  return hipMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

int hipModuleLoadData(const char** module, const char* code) { return *module = code, SUCCESS; }

int hipModuleGetFunction(const Kernel** kernel, const char* module, const char* name) {
  return remembered(standin_find_kernel(kernel, module, name));
}

int hipModuleLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                          unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                          Stream* stream, void** arguments, void** extra) {
  return remembered(standin_launch(kernel, blocks, blocks_y, threads, *arguments, stream));
}

// A program's code is its source.
int hiprtcCreateProgram(char** program, const char* source) { return *program = strdup(source), SUCCESS; }
int hiprtcCompileProgram(char* program, int count, const char** options) {
  return strstr(program, "#include") ? INVALID_VALUE : SUCCESS;
}
int hiprtcGetCodeSize(char* program, size_t* size) { return *size = strlen(program) + 1, SUCCESS; }
int hiprtcGetCode(char* program, char* code) { return strcpy(code, program), SUCCESS; }
int hiprtcGetProgramLogSize(char* program, size_t* size) { return *size = 0, SUCCESS; }
int hiprtcGetProgramLog(char* program, char* log) { return SUCCESS; }
int hiprtcDestroyProgram(char** program) { return free(*program), SUCCESS; }

// Of the runtime below HIP. Its file is the whole allocation.
int hsa_amd_portable_export_dmabuf(const char* address, size_t bytes, int* file, uint64_t* offset) {
  void* start;
  size_t whole;
  if (standin_locate(address, &start, &whole) < 0) return HSA_INVALID_ALLOCATION;
  *offset = address - (char*)start;
  return *offset + bytes > whole ? HSA_INVALID_ALLOCATION : standin_export(file, start, whole);
}
