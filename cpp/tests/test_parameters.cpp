#include <cmath>
#include <cstring>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "check.h"
#include "core/parameters.h"

namespace flag_gems {
namespace {

// Slot n holds the address `base * (n + 1)` and the nth number.
class Values final : public SlotValues {
 public:
  explicit Values(std::uintptr_t base, std::vector<Number> numbers = {})
      : base_(base), numbers_(std::move(numbers)) {}
  std::uintptr_t address(std::size_t slot) const override { return base_ * (slot + 1); }
  Number number(std::size_t slot) const override { return numbers_.at(slot); }

 private:
  std::uintptr_t base_;
  std::vector<Number> numbers_;
};

void encode(TensorMap& map, const TensorMapLayout& layout, std::uintptr_t address) {
  map.words.fill(layout.swizzle);
  map.words[0] = address;
}

template <class T>
T read(PackedParameters& packed, std::size_t index) {
  T value;
  std::memcpy(&value, packed.addresses()[index], sizeof value);
  return value;
}

void constants_and_pointers_keep_their_order_and_width() {
  PackedParameters packed({Constant{static_cast<std::uint64_t>(-5)}, Pointer{1, 6}, Constant{1UL << 40U}},
                          Values(4096), encode);
  check(read<std::int32_t>(packed, 0) == -5);
  check(read<std::uintptr_t>(packed, 1) == 8198);
  check(read<std::int64_t>(packed, 2) == 0x100'0000'0000);
}

void scalars_take_the_kernels_type() {
  using enum ScalarType;
  PackedParameters packed({Scalar{0, kFloat32}, Scalar{0, kFloat64}, Scalar{0, kBool}, Scalar{1, kInt64},
                           Scalar{1, kFloat32}, Scalar{2, kFloat32}},
                          Values(0, {0.1, -0x1000'0000'0000'0001, true}), encode);
  check(read<float>(packed, 0) == 0.1F && read<double>(packed, 1) == 0.1 &&
        read<std::uint8_t>(packed, 2) == 1);
  check(read<std::int64_t>(packed, 3) == -0x1000'0000'0000'0001);
  check(read<float>(packed, 4) == -std::ldexp(1.0F, 60) && read<float>(packed, 5) == 1);
}

void each_descriptor_gets_an_aligned_map_of_its_own() {
  TensorMapLayout swizzled;
  swizzled.swizzle = 3;
  PackedParameters packed({Descriptor{{0, 16}, swizzled}, Constant{1}, Descriptor{{1, 0}, {}}}, Values(4096),
                          encode);
  check(reinterpret_cast<std::uintptr_t>(packed.addresses()[2]) % 128 == 0);
  check(read<TensorMap>(packed, 0).words[0] == 4112 && read<TensorMap>(packed, 0).words[15] == 3);
  check(read<TensorMap>(packed, 2).words[0] == 8192 && read<TensorMap>(packed, 2).words[15] == 0);
}

bool fits(std::size_t count, const Parameter& parameter) {
  const std::vector<Parameter> parameters(count, parameter);
  try {
    PackedParameters::require_room(parameters);
  } catch (const std::length_error&) {
    return false;
  }
  return PackedParameters(parameters, Values(16), encode).addresses()[count - 1] != nullptr;
}

void a_list_that_would_overflow_is_refused() {
  check(fits(512, Constant{0}) && !fits(513, Constant{0}));
  check(fits(16, Descriptor{}) && !fits(17, Descriptor{}));
}

void threads_pack_one_list_at_once() {
  const std::vector<Parameter> shared{Pointer{0, 2}, Descriptor{}};
  std::vector<std::jthread> threads(4);
  for (std::uintptr_t base = 0; std::jthread& thread : threads) {
    thread = std::jthread([&shared, base = base += 16] {
      for (int i = 0; i < 1000; ++i) {
        PackedParameters packed(shared, Values(base), encode);
        check(read<std::uintptr_t>(packed, 0) == base + 2 && read<std::uintptr_t>(packed, 1) == base);
      }
    });
  }
}

}  // namespace
}  // namespace flag_gems

int main() {
  flag_gems::constants_and_pointers_keep_their_order_and_width();
  flag_gems::scalars_take_the_kernels_type();
  flag_gems::each_descriptor_gets_an_aligned_map_of_its_own();
  flag_gems::a_list_that_would_overflow_is_refused();
  flag_gems::threads_pack_one_list_at_once();
}
