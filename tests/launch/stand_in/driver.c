// The CUDA driver, as far as Triton uses it. It records launches, and refuses those that a real one would.
#include <cuda.h>
#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

enum { MOST_PARAMETERS = 512, DEFAULT_SHARED_MEMORY = 49152 };
enum { INFO_SIZED = 4, INFO_REQUIRED_THREADS = 0x10, INFO_PARAMETER = 0x17 };

struct CUmod_st {
  int device;
  _Alignas(8) unsigned char image[];
};

struct CUfunc_st {
  char* name;
  int device, parameters, sizes[MOST_PARAMETERS];
  unsigned threads, shared_memory;
};

_Thread_local int current_context = -1;
static atomic_long launches;
static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static FILE* _Atomic log_stream;
static char* log_text;
static size_t log_size;

long stand_in_launches(void) { return launches; }

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  static atomic_long streams = 1 << 20;  // Apart from the runtime's.
  *stream = stream_handle(current_context < 0 ? 0 : current_context, ++streams);
  return CUDA_SUCCESS;
}

void stand_in_start_recording(void) {
  free(log_text);
  log_stream = open_memstream(&log_text, &log_size);
}

// While recording, a launch waits between these two.
void stand_in_hold(void) { pthread_mutex_lock(&log_lock); }
void stand_in_release(void) { pthread_mutex_unlock(&log_lock); }

// One line of JSON for each launch.
const char* stand_in_stop_recording(void) {
  pthread_mutex_lock(&log_lock);
  fclose(log_stream);
  log_stream = NULL;
  pthread_mutex_unlock(&log_lock);
  return log_text;
}

CUresult cuDriverGetVersion(int* version) {
  *version = DRIVER_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_INVALID_CONTEXT  ? "invalid device context"
          : error == CUDA_ERROR_INVALID_HANDLE ? "invalid resource handle"
                                               : "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return index < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = (CUcontext)(intptr_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0, *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return cuDevicePrimaryCtxRetain(context, current_context); }

CUresult cuCtxSetCurrent(CUcontext context) {
  current_context = (int)(intptr_t)context - 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_context;
  return current_context < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      *value = SHARED_MEMORY;
      break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      *value = SHARED_MEMORY + 1024;
      break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      *value = 65536;
      break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      *value = PROCESSORS;
      break;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      *value = INT32_MAX;
      break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = 1024;
      break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      *value = 2048;
      break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      *value = 32;
      break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *value = 9;
      break;
    default:
      *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)value = pointer;
  return attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const Elf64_Ehdr* header = image;
  if (current_context < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (memcmp(image, ELFMAG, SELFMAG) != 0) return CUDA_ERROR_INVALID_IMAGE;
  size_t size = header->e_shoff + (size_t)header->e_shnum * header->e_shentsize;
  *module = malloc(sizeof **module + size);
  (*module)->device = current_context;
  memcpy((*module)->image, image, size);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  FILE* file = fopen(path, "rb");
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  fseek(file, 0, SEEK_END);
  size_t size = ftell(file);
  rewind(file);
  void* image = malloc(size);
  CUresult result = fread(image, size, 1, file) ? cuModuleLoadData(module, image) : CUDA_ERROR_INVALID_IMAGE;
  free(image);
  fclose(file);
  return result;
}

// The sizes of the parameters come from the machine code, so they owe nothing to whoever launches it.
static void read_info(CUfunction function, const unsigned char* at, const unsigned char* end) {
  while (at < end) {
    struct {
      uint8_t format, attribute;
      uint16_t length;
    } entry;
    uint32_t words[3] = {0};
    memcpy(&entry, at, sizeof entry);
    size_t length = entry.format == INFO_SIZED ? entry.length : 0;
    memcpy(words, at + sizeof entry, length < sizeof words ? length : sizeof words);
    if (entry.attribute == INFO_REQUIRED_THREADS) function->threads = words[0];
    if (entry.attribute == INFO_PARAMETER) {
      function->sizes[words[1] & 0xffff] = (int)(words[2] >> 18);
      function->parameters++;
    }
    at += sizeof entry + length;
  }
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  static const char prefix[] = ".nv.info.";
  const Elf64_Ehdr* header = (const void*)module->image;
  const Elf64_Shdr* sections = (const void*)(module->image + header->e_shoff);
  const char* names = (const char*)module->image + sections[header->e_shstrndx].sh_offset;
  for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; section++) {
    const char* found = names + section->sh_name;
    if (strncmp(found, prefix, strlen(prefix)) != 0 || strcmp(found + strlen(prefix), name) != 0) continue;
    *function = malloc(sizeof **function);
    **function = (struct CUfunc_st){strdup(name), module->device, .shared_memory = DEFAULT_SHARED_MEMORY};
    const unsigned char* info = module->image + section->sh_offset;
    read_info(*function, info, info + section->sh_size);
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->shared_memory = value;
  return CUDA_SUCCESS;
}

// A real map is opaque. This one holds every input, so that equal maps mean equal calls.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  if (current_context < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || (uintptr_t)address % 16 || rank < 1 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  uint64_t words[16] = {(uintptr_t)address, 0, type, rank, interleave << 8 | swizzle, promotion << 8 | fill};
  uint64_t reach = 0;
  for (unsigned dim = 0; dim < rank; dim++) {
    uint64_t stride = dim ? strides[dim - 1] : 0;
    if (!shape[dim] || shape[dim] >> 32 || box[dim] > 256 || stride % 16) return CUDA_ERROR_INVALID_VALUE;
    words[6 + dim] = shape[dim] << 32 | box[dim] << 8 | steps[dim];
    words[11 + dim] = stride;
    reach += (shape[dim] - 1) * stride;
  }
  // The bit that launchers must clear for a small tensor. Set near that size, on both sides of it.
  if (reach < 1 << 24) words[1] = 1 << 21;
  memcpy(map, words, sizeof words);
  return CUDA_SUCCESS;
}

static void record(const CUlaunchConfig* config, CUfunction function, void** parameters) {
  fprintf(log_stream,
          "{\"kernel\": \"%s\", \"device\": %d, \"stream\": %zu, \"grid\": [%u, %u, %u], "
          "\"block\": [%u, %u, %u], \"shared_memory\": %u, \"attributes\": [",
          function->name, function->device, (size_t)config->hStream, config->gridDimX, config->gridDimY,
          config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ, config->sharedMemBytes);
  for (unsigned i = 0; i < config->numAttrs; i++) {
    const CUlaunchAttribute* attribute = &config->attrs[i];
    fprintf(log_stream, "%s[%d, %d]", i ? ", " : "", attribute->id, attribute->value.cooperative);
  }
  fputs("], \"parameters\": [", log_stream);
  for (int i = 0; i < function->parameters; i++) {
    fputs(i ? ", \"" : "\"", log_stream);
    for (int byte = 0; byte < function->sizes[i]; byte++) {
      fprintf(log_stream, "%02x", ((unsigned char*)parameters[i])[byte]);
    }
    fputc('"', log_stream);
  }
  fputs("]}\n", log_stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  if (current_context != function->device) return CUDA_ERROR_INVALID_CONTEXT;
  if (config->hStream && stream_device(config->hStream) != function->device) return CUDA_ERROR_INVALID_HANDLE;
  if (!config->hStream && capturing_stream) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (!config->gridDimX || config->blockDimX != function->threads ||
      config->sharedMemBytes > function->shared_memory) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  launches += !capturing_stream;
  if (log_stream) {
    pthread_mutex_lock(&log_lock);
    if (log_stream) record(config, function, parameters);
    pthread_mutex_unlock(&log_lock);
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_memory, CUstream stream,
                        void** parameters, void** extra) {
  CUlaunchConfig config = {x, y, z, block_x, block_y, block_z, shared_memory, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}
