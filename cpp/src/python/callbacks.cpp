#include "python/callbacks.h"

#include <torch/csrc/Exceptions.h>

#include <utility>

#include "python/conversions.h"

namespace flag_gems {
namespace {

namespace py = pybind11;

// An exception leaves as torch's own type, which its bindings and autograd's threads turn back unchanged.
template <class Function>
auto in_python(const Function& function) {
  TORCH_CHECK(Py_IsInitialized() != 0, "flag_gems: this call needs Python, which has exited");
  const py::gil_scoped_acquire gil;
  try {
    return function();
  } catch (py::error_already_set& raised) {
    raised.restore();
    python_error error;
    error.persist();
    throw std::move(error);
  }
}

class GeneralLauncher final : public Launcher {
 public:
  explicit GeneralLauncher(py::object action) : action_(hold(std::move(action))) {}

  void launch(Slots slots, c10::Device /*device*/) const override {
    in_python([&] {
      py::list values;
      for (const c10::IValue* slot : slots) values.append(to_python(*slot));
      (*action_)(values);
    });
  }

 private:
  std::shared_ptr<const py::object> action_;
};

std::optional<Values> results_of(py::handle results) {
  if (results.ptr() == Py_NotImplemented) return std::nullopt;
  if (!py::isinstance<py::tuple>(results)) return Values{from_python(results)};
  Values values;
  for (const py::handle result : results) values.push_back(from_python(result));
  return values;
}

}  // namespace

std::shared_ptr<const py::object> hold(py::object object) {
  const auto release = [](const py::object* held) {
    if (Py_IsInitialized() == 0) return;  // Python is gone, or going, and its objects with it.
    const py::gil_scoped_acquire gil;
    delete held;
  };
  return {new py::object(std::move(object)), release};
}

std::shared_ptr<Launcher> general_launcher(py::object action) {
  return std::make_shared<GeneralLauncher>(std::move(action));
}

Front python_front(py::object front) {
  return [front = hold(std::move(front))](const c10::FunctionSchema& schema,
                                          c10::ArrayRef<c10::IValue> arguments, bool wants_verdict) {
    if (Py_IsInitialized() == 0) return Answer{};
    return in_python([&] {
      py::list values;
      for (std::size_t i = 0; i < arguments.size(); ++i) {
        values.append(to_python(arguments[i], schema.arguments()[i]));
      }
      const py::tuple answer = (*front)(values, wants_verdict);
      return Answer{.results = results_of(answer[0]),
                    .verdict = answer[1].is_none() ? nullptr : answer[1].cast<std::shared_ptr<Verdict>>()};
    });
  };
}

}  // namespace flag_gems
