// The one kernel behind every op: it replays a cached verdict, and hands any other call to Python.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "aten/call.h"
#include "aten/verdict.h"

namespace flag_gems {

struct Settings {
  bool enabled = false;  // Kernels left registered after `use_gems` pass every call on.
  bool routed = false;
  bool strict = false;
  bool record = false;
};

void configure(Settings settings);
void forget_verdicts();
std::size_t verdict_count();

struct Answer {
  std::optional<Values> results;           // None if the call was declined.
  std::shared_ptr<const Verdict> verdict;  // Null if the next such call needs Python too.
};

// Runs a call as Python dispatch would, counting and logging it.
using Front =
    std::function<Answer(const c10::FunctionSchema&, c10::ArrayRef<c10::IValue>, bool wants_verdict)>;

// One overload's way in.
class Entrance {
 public:
  Entrance(std::vector<Role> roles, bool composite, Front front);

  // Replaces the arguments on `stack` by the results; or leaves them and returns false, for a decline.
  bool attempt(const c10::FunctionSchema& schema, torch::jit::Stack& stack) const;

 private:
  std::optional<Values> results(const c10::FunctionSchema& schema,
                                c10::ArrayRef<c10::IValue> arguments) const;

  std::int64_t id_;
  std::vector<Role> roles_;
  bool composite_;
  Front front_;
};

}  // namespace flag_gems
