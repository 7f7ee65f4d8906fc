#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Device.h>
#include <c10/util/ArrayRef.h>

namespace flag_gems {

// One call's tensors and run-time scalars, then the buffers of its plan.
using Slots = c10::ArrayRef<const c10::IValue*>;

// Makes one launch of a plan, on the current stream of `device`, which is current.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual void launch(Slots slots, c10::Device device) const = 0;
};

}  // namespace flag_gems
