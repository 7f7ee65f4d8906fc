#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "core/number.h"

namespace flag_gems {

// `x * 0.5` reaches a kernel with a tensor for the 0.5. To planners it is still a number.
inline bool is_wrapped_number(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

// ATen wraps a few numbers on the device, as in `2 ** x`, where the host cannot read them.
inline bool is_device_number(const c10::IValue& value) {
  return is_wrapped_number(value) && !value.toTensor().is_cpu();
}

// Of a real number or a 0-dim CPU tensor.
inline Number to_number(const c10::IValue& value) {
  if (is_wrapped_number(value)) {
    // Read in place: `item` goes through the dispatcher, and this runs while a key is being built.
    const at::Tensor& tensor = value.toTensor();
    if (tensor.scalar_type() == c10::kDouble) return *tensor.const_data_ptr<double>();
    if (tensor.scalar_type() == c10::kLong) return *tensor.const_data_ptr<std::int64_t>();
    return *tensor.const_data_ptr<bool>();
  }
  const c10::Scalar scalar = value.isTensor() ? value.toTensor().item() : value.toScalar();
  if (scalar.isBoolean()) return scalar.toBool();
  if (scalar.isFloatingPoint()) return scalar.toDouble();
  return scalar.toLong();
}

}  // namespace flag_gems
