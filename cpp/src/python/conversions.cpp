#include "python/conversions.h"

#include <ATen/core/function_schema.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include "aten/numbers.h"

namespace flag_gems {
namespace {

namespace py = pybind11;

py::object owned(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

py::object borrowed(void* object) {
  return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(object));
}

py::object scalar_to_python(const c10::Scalar& scalar) {
  if (scalar.isSymInt()) return py::cast(scalar.toSymInt());
  if (scalar.isSymFloat()) return py::cast(scalar.toSymFloat());
  if (scalar.isSymBool()) return py::cast(scalar.toSymBool());
  if (scalar.isBoolean()) return py::bool_(scalar.toBool());
  if (scalar.isFloatingPoint()) return py::float_(scalar.toDouble());
  if (scalar.type() == c10::kUInt64) return py::int_(scalar.toUInt64());
  if (!scalar.isComplex()) return py::int_(scalar.toLong());
  return owned(PyComplex_FromDoubles(scalar.toComplexDouble().real(), scalar.toComplexDouble().imag()));
}

}  // namespace

py::object to_python(const c10::IValue& value) {
  if (value.isNone()) return py::none();
  if (is_wrapped_number(value)) return scalar_to_python(value.toTensor().item());
  if (value.isTensor()) return owned(THPVariable_Wrap(value.toTensor()));
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return owned(THPDevice_New(value.toDevice()));
  if (value.isGenerator()) return owned(THPGenerator_Wrap(value.toGenerator()));
  if (!value.isList()) return scalar_to_python(value.toScalar());
  py::list items;
  for (const c10::IValue& item : value.toListRef()) items.append(to_python(item));
  return items;
}

py::object to_python(const c10::IValue& value, const c10::Argument& argument) {
  if (!value.isInt()) return to_python(value);
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  switch ((optional ? optional->getElementType() : argument.real_type())->kind()) {
    case c10::TypeKind::ScalarTypeType:
      return borrowed(torch::getTHPDtype(value.toScalarType()));
    case c10::TypeKind::LayoutType:
      return borrowed(torch::getTHPLayout(value.toLayout()));
    case c10::TypeKind::MemoryFormatType:
      return borrowed(torch::utils::getTHPMemoryFormat(value.toMemoryFormat()));
    default:
      return to_python(value);
  }
}

c10::IValue from_python(py::handle value) {
  if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
  if (value.is_none()) return {};
  if (THPGenerator_Check(value.ptr())) return THPGenerator_Unwrap(value.ptr());
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<std::int64_t>();
  return value.cast<double>();
}

c10::ScalarType to_dtype(py::handle dtype) {
  if (!THPDtype_Check(dtype.ptr())) throw py::type_error("expected a torch.dtype");
  return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

}  // namespace flag_gems
