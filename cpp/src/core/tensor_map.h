#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace flag_gems {

// What describes a tensor to TMA. Only the driver knows what the bytes mean.
struct alignas(128) TensorMap {
  std::array<std::uint64_t, 16> words;
};

// All of a map but the address, in the driver's terms: dimensions go from the innermost out.
struct TensorMapLayout {
  int element_type = 0;
  int swizzle = 0;
  std::vector<std::uint64_t> shape;
  std::vector<std::uint64_t> strides;  // In bytes, for every dimension but the innermost.
  std::vector<std::uint32_t> box;
  bool mends_small_tensor = false;  // Whether to work around older drivers, as newer Tritons do.
};

using TensorMapEncoder = void (*)(TensorMap& map, const TensorMapLayout& layout, std::uintptr_t address);

}  // namespace flag_gems
