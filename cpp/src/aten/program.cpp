#include "aten/program.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided_ops.h>
#include <c10/core/DeviceGuard.h>

namespace flag_gems {
namespace {

// Straight to the backend's kernel: the keys above it have nothing to do for a buffer.
at::Tensor allocate(const Buffer& buffer, c10::Device device) {
  const c10::DispatchKeySet backend(c10::computeDispatchKey(buffer.dtype, c10::kStrided, device));
  return at::_ops::empty_strided::redispatch(backend, c10::fromIntArrayRefKnownNonNegative(buffer.shape),
                                             c10::fromIntArrayRefKnownNonNegative(buffer.strides),
                                             buffer.dtype, c10::kStrided, device, std::nullopt);
}

}  // namespace

Values Program::run(Slots arguments) const {
  const c10::DeviceGuard guard(device);
  Values allocated;
  for (const Buffer& buffer : buffers) allocated.emplace_back(allocate(buffer, device));
  SlotList slots(arguments.begin(), arguments.end());
  for (const c10::IValue& buffer : allocated) slots.push_back(&buffer);

  for (const Step& step : steps) {
    if (const auto* launcher = std::get_if<std::shared_ptr<Launcher>>(&step)) {
      (*launcher)->launch(slots, device);
    } else if (const auto* resize = std::get_if<Resize>(&step)) {
      const at::Tensor& out = slots.at(resize->slot)->toTensor();
      if (out.resize_(resize->shape).strides() != resize->strides) {
        out.as_strided_(resize->shape, resize->strides);
      }
    } else if (const auto* written = std::get_if<BumpVersions>(&step)) {
      for (const std::size_t slot : written->slots) {
        const at::Tensor& tensor = slots.at(slot)->toTensor();
        if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
      }
    } else {
      const auto& [slot, generator] = std::get<DrawSeed>(step);
      slots.at(slot)->toTensor().random_(generator ? std::optional(slots.at(*generator)->toGenerator())
                                                   : std::nullopt);
    }
  }

  Values results;
  for (const auto& slot : outputs) results.push_back(slot ? *slots.at(*slot) : c10::IValue());
  return results;
}

}  // namespace flag_gems
