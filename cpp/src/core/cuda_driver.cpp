#include "core/cuda_driver.h"

#include <dlfcn.h>

#include <array>
#include <stdexcept>
#include <string>

namespace flag_gems::cuda {
namespace {

// One of the driver's functions. Its enumerations are ints and its handles are pointers.
template <class... Arguments>
class Function {
 public:
  explicit Function(const char* name) : name_(name) {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    void* symbol = driver != nullptr ? dlsym(driver, name) : nullptr;
    if (symbol == nullptr)
      throw std::runtime_error(std::string("libcuda.so.1 or its ") + name + " is missing");
    function_ = reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

  int unchecked(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const;

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

[[noreturn]] void fail(const char* function, int result) {
  const char* text = nullptr;
  Function<int, const char**>("cuGetErrorString").unchecked(result, &text);
  throw std::runtime_error(std::string("flag_gems: ") + function + " failed with CUDA error " +
                           std::to_string(result) + ": " + (text != nullptr ? text : "unknown"));
}

template <class... Arguments>
void Function<Arguments...>::operator()(Arguments... arguments) const {
  if (const int result = function_(arguments...); result != 0) fail(name_, result);
}

// Up to CUDA 13.1, the driver sets a bit in the map of a tensor under 128 KB that must be clear.
bool mistakes_small_tensors() {
  constexpr int kLastMistakenVersion = 13010;
  int version = 0;
  Function<int*>("cuDriverGetVersion")(&version);
  return version <= kLastMistakenVersion;
}

}  // namespace

void ensure_context(int device) {
  static const Function<void**> current("cuCtxGetCurrent");
  void* context = nullptr;
  current(&context);
  if (context != nullptr) return;
  int handle = 0;
  Function<int*, int>("cuDeviceGet")(&handle, device);
  Function<void**, int>("cuDevicePrimaryCtxRetain")(&context, handle);
  Function<void*>("cuCtxSetCurrent")(context);
}

void encode_tensor_map(TensorMap& map, const TensorMapLayout& layout, std::uintptr_t address) {
  constexpr int kNotInterleaved = 0;
  constexpr int kPromote128Bytes = 2;
  constexpr int kFillWithZeros = 0;
  constexpr std::uint64_t kMistakenBit = 1U << 21U;
  static constexpr std::array<std::uint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  static const Function<TensorMap*, int, std::uint32_t, std::uintptr_t, const std::uint64_t*,
                        const std::uint64_t*, const std::uint32_t*, const std::uint32_t*, int, int, int, int>
      encode("cuTensorMapEncodeTiled");
  static const bool mistaken = mistakes_small_tensors();
  // The driver wants an array of strides even where one dimension leaves it empty.
  const std::uint64_t* strides = layout.strides.empty() ? layout.shape.data() : layout.strides.data();
  encode(&map, layout.element_type, layout.shape.size(), address, layout.shape.data(), strides,
         layout.box.data(), kEveryElement.data(), kNotInterleaved, layout.swizzle, kPromote128Bytes,
         kFillWithZeros);
  if (mistaken && layout.mends_small_tensor) map.words[1] &= ~kMistakenBit;
}

void launch(std::uintptr_t function, unsigned programs, unsigned threads, unsigned shared_memory,
            void* stream, void** parameters) {
  // Not cuLaunchKernelEx, which drivers modelled on an older CUDA lack.
  static const Function<std::uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        void*, void**, void**>
      launch_kernel("cuLaunchKernel");
  launch_kernel(function, programs, 1, 1, threads, 1, 1, shared_memory, stream, parameters, nullptr);
}

}  // namespace flag_gems::cuda
