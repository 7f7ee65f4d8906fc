// Reduces a boxed call to its cache key and its slots: the counterpart of runtime/signature.py.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "aten/program.h"
#include "core/key.h"

namespace flag_gems {

// What an op declares about one of its arguments.
struct Role {
  bool runtime_scalar = false;
  bool written = false;
};

// Adds the arguments to `key` and `slots`. False if one of them has no key, as a sparse tensor has none.
bool add_arguments(c10::ArrayRef<c10::IValue> arguments, const std::vector<Role>& roles, KeyBuilder& key,
                   SlotList& slots);

// torch's settings that plans depend on.
void add_torch_settings(KeyBuilder& key);

// A composite's Python side sees more than a planner does: gradients, tracers and the backends allowed.
void add_surroundings(Slots tensors, KeyBuilder& key);

}  // namespace flag_gems
