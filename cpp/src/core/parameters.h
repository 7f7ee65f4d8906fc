// A kernel's parameters, and how one call's addresses and numbers become their bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

#include "core/number.h"
#include "core/tensor_map.h"

namespace flag_gems {

enum class ScalarType : std::uint8_t { kBool, kInt64, kFloat32, kFloat64 };

struct Constant {
  std::uint64_t bytes;  // Little-endian; the driver reads as many as the parameter has.
};
struct Pointer {
  std::size_t slot;
  std::int64_t offset;  // In bytes.
};
struct Scalar {
  std::size_t slot;
  ScalarType type;
};
struct Descriptor {
  Pointer base;
  TensorMapLayout layout;
};
using Parameter = std::variant<Constant, Pointer, Scalar, Descriptor>;

// One call's tensors and run-time scalars, then the buffers of its plan.
class SlotValues {
 public:
  virtual ~SlotValues() = default;
  virtual std::uintptr_t address(std::size_t slot) const = 0;
  virtual Number number(std::size_t slot) const = 0;
};

// Lives on the stack of one launch, so threads can share a plan.
class PackedParameters {
 public:
  // Throws std::length_error for a list that is too long to pack.
  static void require_room(const std::vector<Parameter>& parameters);

  PackedParameters(const std::vector<Parameter>& parameters, const SlotValues& slots,
                   TensorMapEncoder encode);
  PackedParameters(const PackedParameters&) = delete;
  PackedParameters& operator=(const PackedParameters&) = delete;

  // The address of each parameter's bytes, as the driver takes them.
  void** addresses() { return addresses_.data(); }

 private:
  static constexpr std::size_t kMostParameters = 512;
  static constexpr std::size_t kMostMaps = 16;

  std::array<TensorMap, kMostMaps> maps_;
  std::array<std::uint64_t, kMostParameters> words_;
  std::array<void*, kMostParameters> addresses_;
};

}  // namespace flag_gems
