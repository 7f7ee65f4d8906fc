// The ways from C++ back into Python. They may be used, and destroyed, on any thread and without the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "aten/launcher.h"
#include "aten/replay.h"

namespace flag_gems {

std::shared_ptr<const pybind11::object> hold(pybind11::object object);

// Launches by `action(slots)`, which calls the installed Triton's own launcher, or its interpreter.
std::shared_ptr<Launcher> general_launcher(pybind11::object action);

// `front(arguments, wants_verdict)` returns the results, or NotImplemented, and a Verdict or None.
Front python_front(pybind11::object front);

}  // namespace flag_gems
