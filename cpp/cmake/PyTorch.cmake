# Defines FlagGems::torch and TORCH_VERSION from the torch of ${Python_EXECUTABLE}, without importing it.
# torch's own CMake package will not do: for a CUDA build it demands the CUDA toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
import importlib.util, runpy
folder = importlib.util.find_spec("torch").submodule_search_locations[0]
print(folder, runpy.run_path(folder + "/version.py")["__version__"], sep=";", end="")]]
  OUTPUT_VARIABLE _torch
  RESULT_VARIABLE _torch_missing
  ERROR_QUIET)
if(_torch_missing)
  message(FATAL_ERROR
    "${Python_EXECUTABLE} has no torch. Install the backend first, and build with --no-build-isolation.")
endif()
list(GET _torch 0 TORCH_FOLDER)
list(GET _torch 1 TORCH_VERSION)

if(NOT TARGET FlagGems::torch)
  add_library(FlagGems::torch INTERFACE IMPORTED)
  target_compile_features(FlagGems::torch INTERFACE cxx_std_20)
  target_include_directories(FlagGems::torch INTERFACE
    "${TORCH_FOLDER}/include" "${TORCH_FOLDER}/include/torch/csrc/api/include")
  target_link_libraries(FlagGems::torch INTERFACE
    "${TORCH_FOLDER}/lib/libtorch_cpu.so" "${TORCH_FOLDER}/lib/libc10.so")
endif()
