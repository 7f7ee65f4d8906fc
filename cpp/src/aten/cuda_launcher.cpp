#include "aten/cuda_launcher.h"

#include <dlfcn.h>

#include <utility>

#include "aten/numbers.h"
#include "core/cuda_driver.h"

namespace flag_gems {
namespace {

class BoxedSlots final : public SlotValues {
 public:
  explicit BoxedSlots(Slots slots) : slots_(slots) {}

  std::uintptr_t address(std::size_t slot) const override {
    return reinterpret_cast<std::uintptr_t>(slots_.at(slot)->toTensor().const_data_ptr());
  }
  Number number(std::size_t slot) const override { return to_number(*slots_.at(slot)); }

 private:
  Slots slots_;
};

// Through torch's stable C interface: its C++ one would need the toolkit's headers.
void* current_stream(c10::Device device) {
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    TORCH_CHECK(symbol != nullptr, "flag_gems: this build of torch has no CUDA streams");
    return reinterpret_cast<std::int32_t (*)(std::int32_t, void**)>(symbol);
  }();
  void* stream = nullptr;
  TORCH_CHECK(get(device.index(), &stream) == 0, "flag_gems: torch has no current stream for ", device);
  return stream;
}

}  // namespace

CudaLauncher::CudaLauncher(const KernelFacts& kernel, unsigned programs, std::vector<Parameter> parameters,
                           std::shared_ptr<const void> owner)
    : kernel_(make_kernel(kernel)),
      programs_(programs),
      parameters_(std::move(parameters)),
      owner_(std::move(owner)) {
  PackedParameters::require_room(parameters_);
}

void CudaLauncher::launch(Slots slots, c10::Device device) const {
  cuda::ensure_context(device.index());
  PackedParameters packed(parameters_, BoxedSlots(slots), cuda::encode_tensor_map);
  kernel_(programs_, current_stream(device), packed.addresses());
}

}  // namespace flag_gems
