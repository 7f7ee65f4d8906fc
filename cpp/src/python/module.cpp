// flag_gems_cpp._native, which flag_gems.dispatch.cpp alone uses. A change here raises FLAGGEMS_PLAN_FORMAT.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include <string>
#include <utility>

#include "aten/cuda_launcher.h"
#include "aten/registration.h"
#include "python/callbacks.h"
#include "python/conversions.h"

namespace flag_gems {
namespace {

namespace py = pybind11;

template <class T>
using Shared = py::class_<T, std::shared_ptr<T>>;
using Sizes = std::vector<std::int64_t>;
using Outputs = std::vector<std::optional<std::size_t>>;

// A program as Python's own executors make them: slots in, and a tensor, a tuple or None out.
struct Action {
  std::shared_ptr<const Program> program;
  bool returns_tuple;
};

py::object call_action(const Action& action, const py::list& arguments) {
  HANDLE_TH_ERRORS
  Values values;
  for (const py::handle argument : arguments) values.push_back(from_python(argument));
  SlotList slots;
  for (const c10::IValue& value : values) slots.push_back(&value);
  const Values results = [&] {
    const py::gil_scoped_release released;
    return action.program->run(slots);
  }();
  if (!action.returns_tuple) return to_python(results.at(0));
  py::tuple tuple(results.size());
  for (std::size_t i = 0; i < results.size(); ++i) tuple[i] = to_python(results[i]);
  return tuple;
  END_HANDLE_TH_ERRORS_PYBIND
}

void bind_launchers(py::module_& module) {
  py::enum_<ScalarType>(module, "ScalarType")
      .value("u1", ScalarType::kBool)
      .value("i64", ScalarType::kInt64)
      .value("fp32", ScalarType::kFloat32)
      .value("fp64", ScalarType::kFloat64);
  py::class_<TensorMapLayout>(module, "TensorMapLayout")
      .def(py::init<int, int, std::vector<std::uint64_t>, std::vector<std::uint64_t>,
                    std::vector<std::uint32_t>, bool>());
  py::class_<Constant>(module, "Constant").def(py::init<std::uint64_t>());
  py::class_<Pointer>(module, "Pointer").def(py::init<std::size_t, std::int64_t>());
  py::class_<Scalar>(module, "Scalar").def(py::init<std::size_t, ScalarType>());
  py::class_<Descriptor>(module, "Descriptor").def(py::init<Pointer, TensorMapLayout>());
  py::class_<KernelFacts>(module, "KernelFacts")
      .def(py::init<std::string, std::string, std::uintptr_t, int, unsigned, unsigned, unsigned>());

  const Shared<Launcher> launcher(module, "Launcher");
  module.def("general_launcher", &general_launcher);
  module.def("cuda_launcher",
             [](const KernelFacts& kernel, unsigned programs, std::vector<Parameter> parameters,
                py::object owner) -> std::shared_ptr<Launcher> {
               return std::make_shared<CudaLauncher>(kernel, programs, std::move(parameters),
                                                     hold(std::move(owner)));
             });
}

void bind_programs(py::module_& module) {
  py::class_<Buffer>(module, "Buffer").def(py::init([](Sizes shape, Sizes strides, py::handle dtype) {
    return Buffer{.shape = std::move(shape), .strides = std::move(strides), .dtype = to_dtype(dtype)};
  }));
  py::class_<Resize>(module, "Resize").def(py::init<std::size_t, Sizes, Sizes>());
  py::class_<DrawSeed>(module, "DrawSeed").def(py::init<std::size_t, std::optional<std::size_t>>());
  py::class_<BumpVersions>(module, "BumpVersions").def(py::init<std::vector<std::size_t>>());
  py::class_<Action>(module, "Program")
      .def(py::init([](const std::string& device, std::vector<Buffer> buffers, std::vector<Step> steps,
                       Outputs outputs, bool returns_tuple) {
        Program program{.device = c10::Device(device),
                        .buffers = std::move(buffers),
                        .steps = std::move(steps),
                        .outputs = std::move(outputs)};
        return Action{.program = std::make_shared<Program>(std::move(program)),
                      .returns_tuple = returns_tuple};
      }))
      .def("__call__", &call_action);
}

void bind_verdicts(py::module_& module) {
  Shared<Tally>(module, "Tally").def(py::init<>()).def("take", [](Tally& tally) {
    return tally.calls.exchange(0);
  });
  // An input is the index of one of the composite's tensors, or a number in a tuple.
  py::class_<Shortcut>(module, "Shortcut").def(py::init([](const py::list& inputs, std::size_t output) {
    Shortcut shortcut{.inputs = {}, .output = output};
    for (const py::handle input : inputs) {
      if (py::isinstance<py::tuple>(input)) {
        shortcut.inputs.emplace_back(std::in_place_index<1>, from_python(input.cast<py::tuple>()[0]));
      } else {
        shortcut.inputs.emplace_back(std::in_place_index<0>, input.cast<std::size_t>());
      }
    }
    return shortcut;
  }));
  Shared<Verdict>(module, "Verdict")
      .def_static("replay",
                  [](std::shared_ptr<Tally> tally, const Action& action, std::optional<Shortcut> shortcut) {
                    return Verdict{.tally = std::move(tally),
                                   .program = action.program,
                                   .shortcut = std::move(shortcut)};
                  })
      .def_static("decline", [](std::shared_ptr<Tally> tally, bool by_policy) {
        return Verdict{.tally = std::move(tally), .program = nullptr, .shortcut = {}, .by_policy = by_policy};
      });
  module.def("forget_verdicts", &forget_verdicts);
  module.def("verdict_count", &verdict_count);
}

void bind_dispatch(py::module_& module) {
  py::class_<Role>(module, "Role").def(py::init<bool, bool>());
  Shared<Entrance>(module, "Entrance")
      .def(py::init([](std::vector<Role> roles, bool composite, py::object front) {
        return std::make_shared<Entrance>(std::move(roles), composite, python_front(std::move(front)));
      }));
  py::class_<Registration>(module, "Registration")
      .def(py::init<std::string, std::string, std::vector<std::string>, std::shared_ptr<Entrance>>())
      .def("remove", &Registration::remove);
  module.def("configure", [](bool enabled, bool routed, bool strict, bool record) {
    configure({.enabled = enabled, .routed = routed, .strict = strict, .record = record});
  });
}

}  // namespace
}  // namespace flag_gems

PYBIND11_MODULE(_native, module) {
  flag_gems::bind_launchers(module);
  flag_gems::bind_programs(module);
  flag_gems::bind_verdicts(module);
  flag_gems::bind_dispatch(module);
}
