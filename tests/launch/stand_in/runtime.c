// The CUDA runtime, as far as PyTorch uses it. With it, torch's own CUDA tensors, allocator, streams and
// autograd threads work. Device memory holds nothing, and the host crashes if it touches any, as on a chip.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "machine.h"

int cuDeviceGetAttribute(int* value, int attribute, int device);

static const size_t MEMORY = 80UL << 30;

_Atomic(void*) capturing_stream;
atomic_long native_launches;
static atomic_long handles;
static char answer[256];
static size_t answer_size;
static long long count_answers[sizeof(long long) + 1];  // By the size of the read.

long stand_in_native_launches(void) { return native_launches; }

static void* new_handle(void) { return (void*)++handles; }

static cudaError_t synchronise(void) {
  return capturing_stream ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = DEVICES;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_context < 0 ? 0 : current_context;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= DEVICES) return cudaErrorInvalidDevice;
  current_context = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = DRIVER_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .major = 9,
      .totalGlobalMem = MEMORY,
      .multiProcessorCount = PROCESSORS,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = SHARED_MEMORY,
      .sharedMemPerMultiprocessor = SHARED_MEMORY + 1024,
      .l2CacheSize = 50 << 20,
  };
  const char* name = getenv("STAND_IN_NAME");
  strncpy(properties->name, name ? name : "NVIDIA H100 (recording stand-in)", sizeof properties->name - 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);  // The two enumerations agree.
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* function) {
  *attributes =
      (struct cudaFuncAttributes){.ptxVersion = 90, .binaryVersion = 90, .maxThreadsPerBlock = 1024};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function,
                                                                   int threads, size_t shared_memory,
                                                                   unsigned flags) {
  *blocks = 1;
  return cudaSuccess;
}

static cudaError_t map(void** memory, size_t size, int protection) {
  if (current_context < 0) current_context = 0;
  *memory = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *memory == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t size) { return map(memory, size, PROT_NONE); }

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned flags) {
  return map(memory, size, PROT_READ | PROT_WRITE);
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = MEMORY;
  return cudaSuccess;
}

void stand_in_answer_next_read(const void* bytes, size_t size) {
  answer_size = size < sizeof answer ? size : sizeof answer;
  memcpy(answer, bytes, answer_size);
}

void stand_in_answer_counts(size_t size, long long count) { count_answers[size] = count; }

// A read gives zeros, but a lone bool is true: transformers would otherwise take every batch for packed.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) {
    memset(to, size == 1, size);
    if (size == 4 || size == 8) memcpy(to, &count_answers[size], size);
    memcpy(to, answer, answer_size < size ? answer_size : size);
    answer_size = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t stream) { return cudaSuccess; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  int device = 0;
  cudaGetDevice(&device);
  *stream = stream_handle(device, ++handles);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new_handle();
  return cudaSuccess;
}

static float elapsed = 1e6f;

void stand_in_be_idle(void) { elapsed = 0; }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = elapsed;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return synchronise(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronise(); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  capturing_stream = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  capturing_stream = NULL;
  *graph = new_handle();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  *status =
      stream && stream == capturing_stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** edges,
#endif
                                     size_t* count) {
  if (id) *id = (uintptr_t)stream;
  if (graph) *graph = (cudaGraph_t)stream;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = 1;
  return cudaSuccess;
}
