#pragma once

#include <cstdint>
#include <variant>

namespace flag_gems {

// A Python number. Its type matters: True, 1 and 1.0 promote differently.
using Number = std::variant<bool, std::int64_t, double>;

template <class T>
T as(const Number& number) {
  return std::visit([](auto value) { return static_cast<T>(value); }, number);
}

}  // namespace flag_gems
