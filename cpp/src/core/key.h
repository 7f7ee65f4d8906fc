// A call's cache key. Calls with equal keys are equal in all that a planner can see (runtime/signature.py).
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/number.h"

namespace flag_gems {

using Key = std::vector<std::int64_t>;

struct KeyHash {
  std::size_t operator()(const Key& key) const noexcept;
};

struct TensorFacts {
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;
  std::int64_t kind = 0;  // Its dtype and device.
  std::uintptr_t address = 0;
  const void* storage = nullptr;
};

// Takes a call's arguments in order. Each is tagged with its type, so that no two calls run together.
class KeyBuilder {
 public:
  // Starts another key in the memory of the last, so that a hit allocates nothing.
  void clear();

  void none();
  void list(std::size_t length);
  void text(std::string_view text);
  void number(const Number& number);
  // Of a number that is read at each call, planners see only the type, and whether it is 0 or 1.
  void runtime_number(const Number& number);
  void tensor(const TensorFacts& tensor, bool written);
  // Anything else that the call's outcome depends on.
  void fact(std::int64_t value);

  // Call it once. The key lasts until the next `clear`.
  const Key& finish();

 private:
  struct Placement {
    const void* storage;
    std::uintptr_t address;
    bool written;
  };

  void add_overlaps();

  Key key_;
  std::vector<Placement> tensors_;
  bool writes_ = false;
};

}  // namespace flag_gems
