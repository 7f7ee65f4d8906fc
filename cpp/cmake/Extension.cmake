# The Python package flag_gems_cpp.
set(aten_sources
  src/aten/call.cpp src/aten/cuda_launcher.cpp src/aten/program.cpp src/aten/registration.cpp
  src/aten/replay.cpp)
set(python_sources src/python/callbacks.cpp src/python/conversions.cpp src/python/module.cpp)
Python_add_library(_native MODULE WITH_SOABI
  ${core_sources} src/core/cuda_driver.cpp ${aten_sources} ${python_sources})
target_include_directories(_native PRIVATE src)

# torch's headers are most of the build, so they are read twice in all: once on each of two cores.
set_source_files_properties(${aten_sources} PROPERTIES UNITY_GROUP aten)
set_source_files_properties(${python_sources} PROPERTIES UNITY_GROUP python)
set_target_properties(_native PROPERTIES UNITY_BUILD_MODE GROUP CXX_VISIBILITY_PRESET hidden)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set_target_properties(_native PROPERTIES UNITY_BUILD ON)
endif()

if(FLAGGEMS_USE_EXTERNAL_PYBIND11)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
    OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(PYBIND11_NOPYTHON ON)
  find_package(pybind11 2.13 CONFIG QUIET HINTS "${pybind11_hint}")
endif()
if(pybind11_FOUND)
  message(STATUS "pybind11: ${pybind11_VERSION}, from ${pybind11_INCLUDE_DIR}")
  target_include_directories(_native SYSTEM BEFORE PRIVATE "${pybind11_INCLUDE_DIR}")
else()
  message(STATUS "pybind11: torch's copy")
endif()
target_link_libraries(_native PRIVATE FlagGems::torch "${TORCH_FOLDER}/lib/libtorch_python.so" ${CMAKE_DL_LIBS})

if(FLAGGEMS_USE_EXTERNAL_TRITON_JIT)
  if(NOT FLAGGEMS_BACKEND MATCHES "^(CUDA|IX)$")
    message(FATAL_ERROR "FLAGGEMS_USE_EXTERNAL_TRITON_JIT serves CUDA and IX. Leave it off for "
      "${FLAGGEMS_BACKEND}, whose kernels go through Triton's own launcher.")
  endif()
  find_package(TritonJIT 0.1 CONFIG REQUIRED)
  if(NOT TritonJIT_BACKEND STREQUAL FLAGGEMS_BACKEND)
    message(FATAL_ERROR "The libtriton_jit in ${TritonJIT_DIR} was built for ${TritonJIT_BACKEND}, "
      "but FLAGGEMS_BACKEND is ${FLAGGEMS_BACKEND}.")
  endif()
  target_sources(_native PRIVATE src/core/triton_jit_kernel.cpp)
  target_link_libraries(_native PRIVATE TritonJIT::triton_jit)
  set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
else()
  target_sources(_native PRIVATE src/core/driver_kernel.cpp)
endif()

set(uses_triton_jit False)
set(replays_user_ops False)
if(FLAGGEMS_USE_EXTERNAL_TRITON_JIT)
  set(uses_triton_jit True)
endif()
if(FLAGGEMS_BUILD_POINTWISE_DYNAMIC_CPP)
  set(replays_user_ops True)
endif()

# The build folder holds an importable package too.
set(package "${PROJECT_BINARY_DIR}/flag_gems_cpp")
configure_file(src/python/__init__.py.in "${package}/__init__.py" @ONLY)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
install(TARGETS _native DESTINATION .)
install(FILES "${package}/__init__.py" DESTINATION .)
