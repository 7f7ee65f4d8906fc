#include "aten/registration.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <torch/version.h>

#include <utility>

namespace flag_gems {
namespace {

using BoxedKernel = std::function<void(const c10::OperatorHandle&, c10::DispatchKeySet, c10::Stack*)>;

BoxedKernel present_kernel([[maybe_unused]] const c10::OperatorHandle& op,
                           [[maybe_unused]] c10::DispatchKey key) {
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 209
  return [kernel = op.getComputedKernelForDispatchKey(key)](const c10::OperatorHandle& called,
                                                            c10::DispatchKeySet keys, c10::Stack* stack) {
    kernel.callBoxed(called, keys, stack);
  };
#else
  // A replaced kernel is out of reach here, so Python registers only ops that never decline.
  return [](const c10::OperatorHandle& called, c10::DispatchKeySet, c10::Stack*) {
    TORCH_CHECK(false, "flag_gems: ", called.operator_name(), " cannot fall back before torch 2.9");
  };
#endif
}

struct Route {
  std::shared_ptr<const Entrance> entrance;
  BoxedKernel previous;
};

class ReplayKernel final : public c10::OperatorKernel {
 public:
  explicit ReplayKernel(Route route) : route_(std::make_shared<const Route>(std::move(route))) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    // A copy: while this call waits for the GIL, another thread's `disable()` may destroy the kernel.
    const std::shared_ptr<const Route> route = route_;
    if (!route->entrance->attempt(op.schema(), *stack)) route->previous(op, keys, stack);
  }

 private:
  std::shared_ptr<const Route> route_;
};

// Overriding is what the user asked for, so torch's warning about it says nothing.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

Registration::Registration(const std::string& name, const std::string& overload,
                           const std::vector<std::string>& keys,
                           const std::shared_ptr<const Entrance>& entrance) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  // Taken first: a kernel on the backend key changes what the autograd key resolves to.
  std::vector<std::pair<c10::DispatchKey, BoxedKernel>> previous;
  for (const std::string& text : keys) {
    const c10::DispatchKey key = c10::parseDispatchKey(text);
    previous.emplace_back(key, present_kernel(op, key));
  }

  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto library = std::make_shared<torch::Library>(torch::Library::IMPL, name.substr(0, name.find(':')),
                                                  std::nullopt, __FILE__, __LINE__);
  const std::string full_name = overload.empty() ? name : name + "." + overload;
  for (auto& [key, kernel] : previous) {
    auto functor = std::make_unique<ReplayKernel>(Route{.entrance = entrance, .previous = std::move(kernel)});
    library->impl(full_name.c_str(),
                  torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(functor))));
  }
  library_ = std::move(library);
}

}  // namespace flag_gems
