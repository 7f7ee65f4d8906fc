// Between the dispatcher's values and Python's. All of these need the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "aten/program.h"

namespace flag_gems {

pybind11::object to_python(const c10::IValue& value);

// The dispatcher holds a dtype, a layout and a memory format as integers; the schema tells them apart.
pybind11::object to_python(const c10::IValue& value, const c10::Argument& argument);

// A tensor, a real number or None.
c10::IValue from_python(pybind11::handle value);

c10::ScalarType to_dtype(pybind11::handle dtype);

}  // namespace flag_gems
