#include "core/parameters.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace flag_gems {
namespace {

static_assert(std::endian::native == std::endian::little, "a narrow parameter is the start of its word");

std::uintptr_t address_of(const Pointer& pointer, const SlotValues& slots) {
  return slots.address(pointer.slot) + pointer.offset;
}

std::uint64_t bytes_of(const Number& number, ScalarType type) {
  switch (type) {
    case ScalarType::kBool:
      return as<bool>(number) ? 1 : 0;
    case ScalarType::kInt64:
      return as<std::int64_t>(number);
    case ScalarType::kFloat32:
      // Through a double, as a Python float goes: a large integer rounds twice.
      return std::bit_cast<std::uint32_t>(static_cast<float>(as<double>(number)));
    case ScalarType::kFloat64:
      return std::bit_cast<std::uint64_t>(as<double>(number));
  }
  throw std::invalid_argument("unknown scalar type");
}

}  // namespace

void PackedParameters::require_room(const std::vector<Parameter>& parameters) {
  const std::size_t maps = std::ranges::count_if(
      parameters, [](const Parameter& parameter) { return std::holds_alternative<Descriptor>(parameter); });
  if (parameters.size() > kMostParameters || maps > kMostMaps) {
    throw std::length_error("the kernel has too many parameters");
  }
}

PackedParameters::PackedParameters(const std::vector<Parameter>& parameters, const SlotValues& slots,
                                   TensorMapEncoder encode) {
  std::size_t maps = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter* parameter = &parameters[i];
    addresses_.at(i) = &words_[i];
    if (const auto* constant = std::get_if<Constant>(parameter)) {
      words_[i] = constant->bytes;
    } else if (const auto* pointer = std::get_if<Pointer>(parameter)) {
      words_[i] = address_of(*pointer, slots);
    } else if (const auto* scalar = std::get_if<Scalar>(parameter)) {
      words_[i] = bytes_of(slots.number(scalar->slot), scalar->type);
    } else {
      const auto& descriptor = std::get<Descriptor>(*parameter);
      TensorMap& map = maps_.at(maps++);
      encode(map, descriptor.layout, address_of(descriptor.base, slots));
      addresses_[i] = &map;
    }
  }
}

}  // namespace flag_gems
