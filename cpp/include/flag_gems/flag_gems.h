// flag_gems for a C++ program: after `enable()`, its ATen calls run our kernels.
//
// Planning and compiling are Python's, so the first call starts an interpreter if the process has none.
// Each function may be called from any thread, and throws std::runtime_error with Python's message.
#pragma once

namespace flag_gems {

// As Python's `flag_gems.enable()` with USE_C_EXTENSION=1. FLAGGEMS_POLICY sets the policy.
void enable();

void disable();

// Prints how many calls of each op ran on Triton, and why the others did not.
void report();

}  // namespace flag_gems
