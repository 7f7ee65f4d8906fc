#pragma once

#include <memory>
#include <vector>

#include "aten/launcher.h"
#include "core/kernel.h"
#include "core/parameters.h"

namespace flag_gems {

// Launches with no Python, on CUDA and on drivers that imitate it.
class CudaLauncher final : public Launcher {
 public:
  // `owner` keeps the kernel's module loaded.
  CudaLauncher(const KernelFacts& kernel, unsigned programs, std::vector<Parameter> parameters,
               std::shared_ptr<const void> owner);

  void launch(Slots slots, c10::Device device) const override;

 private:
  Kernel kernel_;
  unsigned programs_;
  std::vector<Parameter> parameters_;
  std::shared_ptr<const void> owner_;
};

}  // namespace flag_gems
