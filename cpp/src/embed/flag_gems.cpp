#include "flag_gems/flag_gems.h"

#include <Python.h>

#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>

namespace flag_gems {
namespace {

using Object = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

// It is never finalised: plans hold its objects until the process ends.
void start_python() {
  if (Py_IsInitialized() != 0) return;
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  config.install_signal_handlers = 0;
  config.buffered_stdio = 0;
  // From its executable, Python finds the environment that this library was built in.
  PyStatus status = PyConfig_SetBytesString(&config, &config.program_name, FLAGGEMS_PYTHON);
  if (PyStatus_Exception(status) == 0) status = Py_InitializeFromConfig(&config);
  PyConfig_Clear(&config);
  if (PyStatus_Exception(status) != 0) {
    throw std::runtime_error(std::string("flag_gems cannot start " FLAGGEMS_PYTHON ": ") + status.err_msg);
  }
  PyEval_SaveThread();
}

std::string take_error() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Object text(PyObject_Str(value), Py_DecRef);
  const char* message = text ? PyUnicode_AsUTF8(text.get()) : nullptr;
  for (PyObject* part : {type, value, traceback}) Py_DecRef(part);
  PyErr_Clear();
  return std::string("flag_gems: ") + (message != nullptr ? message : "Python raised an exception");
}

void run_python(const char* code) {
  static std::once_flag started;
  std::call_once(started, start_python);
  std::string error;
  const PyGILState_STATE gil = PyGILState_Ensure();
  {
    const Object names(PyDict_New(), Py_DecRef);
    const Object result(PyRun_String(code, Py_file_input, names.get(), names.get()), Py_DecRef);
    if (!result) error = take_error();
  }
  PyGILState_Release(gil);
  if (!error.empty()) throw std::runtime_error(error);
}

}  // namespace

void enable() { run_python("import os, flag_gems; os.environ['USE_C_EXTENSION'] = '1'; flag_gems.enable()"); }

void disable() { run_python("import flag_gems; flag_gems.disable()"); }

void report() { run_python("import flag_gems; flag_gems.report()"); }

}  // namespace flag_gems
