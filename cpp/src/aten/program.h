// A plan made ready to run: the counterpart of runtime/program.py.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "aten/launcher.h"

namespace flag_gems {

struct Buffer {
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  c10::ScalarType dtype;
};
struct Resize {
  std::size_t slot;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};
struct DrawSeed {
  std::size_t slot;
  std::optional<std::size_t> generator;  // A slot.
};
struct BumpVersions {
  std::vector<std::size_t> slots;
};
using Step = std::variant<Resize, DrawSeed, BumpVersions, std::shared_ptr<Launcher>>;

using Values = c10::SmallVector<c10::IValue, 8>;
using SlotList = c10::SmallVector<const c10::IValue*, 24>;

struct Program {
  c10::Device device;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<std::optional<std::size_t>> outputs;  // Slots.

  // Takes the call's own slots, and returns a tensor or None for each output.
  Values run(Slots arguments) const;
};

}  // namespace flag_gems
