#include "aten/replay.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "aten/numbers.h"
#include "core/cache.h"

namespace flag_gems {
namespace {

constexpr std::size_t kCapacity = 8192;

// Aligned to a word, so that reading it is one instruction.
struct alignas(4) SharedSettings : Settings {};

std::atomic<SharedSettings> current_settings;
// In every key, so that a verdict reached while the cache was being emptied is never found.
std::atomic<std::int64_t> generation;
std::atomic<std::int64_t> entrances;

// Never destroyed: it holds Python objects, and other threads may be calling ops as the process exits.
Cache<Verdict>& verdicts() {
  static auto* const cache = [] {
    const auto unlock = [] { verdicts().unlock(); };
    pthread_atfork([] { verdicts().lock(); }, unlock, unlock);
    return new Cache<Verdict>(kCapacity);
  }();
  return *cache;
}

// Logging and raising are Python's.
bool needs_python(const Verdict& verdict, Settings settings) {
  return verdict.program ? settings.record : settings.strict && !verdict.by_policy;
}

Values run_shortcut(const Shortcut& shortcut, const Program& program, Slots tensors) {
  SlotList slots;
  for (const auto& input : shortcut.inputs) {
    const auto* slot = std::get_if<std::size_t>(&input);
    slots.push_back(slot != nullptr ? tensors.at(*slot) : &std::get<c10::IValue>(input));
  }
  Values results = program.run(slots);
  return {std::move(results.at(shortcut.output))};
}

void push_results(const c10::FunctionSchema& schema, Values& results, torch::jit::Stack& stack) {
  const std::vector<c10::Argument>& returns = schema.returns();
  if (returns.size() == 1 && returns[0].type()->kind() == c10::TypeKind::ListType) {
    c10::List<at::Tensor> list;
    for (c10::IValue& result : results) list.push_back(std::move(result).toTensor());
    stack.emplace_back(std::move(list));
    return;
  }
  for (std::size_t i = 0; i < returns.size(); ++i) {
    c10::IValue& result = results.at(i);
    // ATen has an undefined tensor where Python has None.
    if (result.isNone() && returns[i].type()->kind() == c10::TypeKind::TensorType) result = at::Tensor();
    stack.push_back(std::move(result));
  }
}

}  // namespace

void configure(Settings settings) { current_settings = {settings}; }

void forget_verdicts() {
  ++generation;
  verdicts().clear();
}

std::size_t verdict_count() { return verdicts().size(); }

Entrance::Entrance(std::vector<Role> roles, bool composite, Front front)
    : id_(entrances++), roles_(std::move(roles)), composite_(composite), front_(std::move(front)) {}

bool Entrance::attempt(const c10::FunctionSchema& schema, torch::jit::Stack& stack) const {
  std::optional<Values> computed = results(schema, torch::jit::last(stack, roles_.size()));
  if (!computed) return false;
  torch::jit::drop(stack, roles_.size());
  push_results(schema, *computed, stack);
  return true;
}

std::optional<Values> Entrance::results(const c10::FunctionSchema& schema,
                                        c10::ArrayRef<c10::IValue> arguments) const {
  const Settings settings = current_settings.load();
  // Only PyTorch's own kernels make a device number, in the course of a call that was left to them.
  if (!settings.enabled || std::ranges::any_of(arguments, is_device_number)) return std::nullopt;
  thread_local KeyBuilder builder;
  builder.clear();
  SlotList slots;
  if (!add_arguments(arguments, roles_, builder, slots)) return front_(schema, arguments, false).results;
  builder.fact(generation);
  builder.fact((id_ * 2) + (settings.routed ? 1 : 0));
  add_torch_settings(builder);
  if (composite_) add_surroundings(slots, builder);
  const Key& key = builder.finish();

  const std::shared_ptr<const Verdict> verdict = verdicts().find(key);
  if (!verdict || needs_python(*verdict, settings)) {
    Key kept = key;  // Python may call other ops, which reuse the builder.
    Answer answer = front_(schema, arguments, !verdict);
    if (answer.verdict) verdicts().insert(std::move(kept), answer.verdict);
    return std::move(answer.results);
  }
  verdict->tally->calls.fetch_add(1, std::memory_order_relaxed);
  if (!verdict->program) return std::nullopt;
  if (verdict->shortcut) return run_shortcut(*verdict->shortcut, *verdict->program, slots);
  return verdict->program->run(slots);
}

}  // namespace flag_gems
