// What Python decided about a kind of call, kept so that it is not asked again.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "aten/program.h"

namespace flag_gems {

// Calls that `stats()` has not collected yet.
struct Tally {
  std::atomic<std::int64_t> calls = 0;
};

// How a composite reaches the op beneath it.
struct Shortcut {
  // For each of the program's slots, one of the composite's or a number.
  std::vector<std::variant<std::size_t, c10::IValue>> inputs;
  std::size_t output;
};

struct Verdict {
  std::shared_ptr<Tally> tally;
  std::shared_ptr<const Program> program;  // Null for a decline.
  std::optional<Shortcut> shortcut;
  bool by_policy = false;  // A decline that `strict` allows.
};

}  // namespace flag_gems
