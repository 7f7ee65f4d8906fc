// A compiled kernel. The build picks who launches it: the driver, or an installed libtriton_jit.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace flag_gems {

struct KernelFacts {
  std::string name;
  std::string folder;           // In Triton's cache.
  std::uintptr_t function = 0;  // As Triton loaded it.
  int device = 0;
  unsigned warps = 0;
  unsigned warp_size = 0;
  unsigned shared_memory = 0;
};

using Kernel = std::function<void(unsigned programs, void* stream, void** parameters)>;

// Throws std::invalid_argument for a kernel that this build would launch wrongly.
Kernel make_kernel(const KernelFacts& facts);

}  // namespace flag_gems
