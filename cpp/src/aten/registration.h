#pragma once

#include <memory>
#include <string>
#include <vector>

#include "aten/replay.h"

namespace flag_gems {

// Puts an entrance on dispatch keys of one overload, until it is destroyed.
// Calls that it declines go to the kernels that were there.
class Registration {
 public:
  // `name` is qualified, as "aten::mm" is.
  Registration(const std::string& name, const std::string& overload, const std::vector<std::string>& keys,
               const std::shared_ptr<const Entrance>& entrance);

  void remove() { library_.reset(); }

 private:
  std::shared_ptr<void> library_;
};

}  // namespace flag_gems
