#include "core/cuda_driver.h"
#include "core/kernel.h"

namespace flag_gems {

Kernel make_kernel(const KernelFacts& facts) {
  return [function = facts.function, threads = facts.warps * facts.warp_size,
          shared_memory = facts.shared_memory](unsigned programs, void* stream, void** parameters) {
    cuda::launch(function, programs, threads, shared_memory, stream, parameters);
  };
}

}  // namespace flag_gems
