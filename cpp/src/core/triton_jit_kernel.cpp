#include <triton_jit/backend_config.h>
#include <triton_jit/triton_kernel.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "core/kernel.h"

namespace flag_gems {
namespace {

class LazyKernel {
 public:
  explicit LazyKernel(const KernelFacts& facts)
      : kernel_(facts.folder, facts.name), warps_(static_cast<int>(facts.warps)) {}

  void launch(unsigned programs, void* stream, void** parameters) {
    // The library loads a kernel in its first launch, with no lock around the handle.
    std::unique_lock lock(loading_, std::defer_lock);
    if (!loaded_) lock.lock();
    kernel_.launch_with_signature(programs, 1, 1, warps_, static_cast<triton_jit::DefaultStreamType>(stream),
                                  parameters, "");
    loaded_ = true;
  }

 private:
  triton_jit::TritonKernel kernel_;
  int warps_;
  std::mutex loading_;
  std::atomic<bool> loaded_ = false;
};

}  // namespace

Kernel make_kernel(const KernelFacts& facts) {
  if (facts.device != 0) throw std::invalid_argument("libtriton_jit loads a kernel on one device only");
  if (facts.warp_size != triton_jit::DefaultBackend::WARP_SIZE) {
    throw std::invalid_argument("libtriton_jit assumes another warp size");
  }
  return [kernel = std::make_shared<LazyKernel>(facts)](unsigned programs, void* stream, void** parameters) {
    kernel->launch(programs, stream, parameters);
  };
}

}  // namespace flag_gems
