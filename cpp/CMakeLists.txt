# The C++ dispatch layer. docs/cpp.md describes the options.
cmake_minimum_required(VERSION 3.25)

file(STRINGS ../src/flag_gems/__init__.py version REGEX "^__version__")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" version "${version}")
project(FlagGems VERSION ${version} LANGUAGES CXX)

# Of what Python and the extension exchange. flag_gems/dispatch/cpp/extension.py has the same number.
set(FLAGGEMS_PLAN_FORMAT 2)

option(FLAGGEMS_BUILD_C_EXTENSIONS "Build the extension" OFF)
option(FLAGGEMS_BUILD_CTESTS "Build the ctest tests" ${FLAGGEMS_BUILD_C_EXTENSIONS})
option(FLAGGEMS_INSTALL "Install CMake targets for downstream projects" ON)
option(FLAGGEMS_USE_EXTERNAL_TRITON_JIT "Launch through the libtriton_jit at TritonJIT_ROOT" OFF)
option(FLAGGEMS_USE_EXTERNAL_PYBIND11 "Prefer the environment's pybind11 to torch's copy" ON)
option(FLAGGEMS_BUILD_POINTWISE_DYNAMIC_CPP "Also replay users' own ops from C++" OFF)
set(FLAGGEMS_BACKEND CUDA CACHE STRING "CUDA, NPU, MUSA, GCU, MLU or IX")
if(NOT FLAGGEMS_BACKEND MATCHES "^(CUDA|NPU|MUSA|GCU|MLU|IX)$")
  message(FATAL_ERROR "FLAGGEMS_BACKEND is '${FLAGGEMS_BACKEND}'; it must be CUDA, NPU, MUSA, GCU, MLU or IX")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)

# Needs neither torch nor Python.
set(core_sources src/core/key.cpp src/core/parameters.cpp)
list(TRANSFORM core_sources PREPEND "${PROJECT_SOURCE_DIR}/")

if(FLAGGEMS_BUILD_C_EXTENSIONS)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  include(cmake/PyTorch.cmake)
  include(cmake/Extension.cmake)
  if(FLAGGEMS_INSTALL)
    include(cmake/Downstream.cmake)
  endif()
elseif(SKBUILD)
  message(WARNING "This wheel will hold no extension; CMAKE_ARGS=-DFLAGGEMS_BUILD_C_EXTENSIONS=ON builds it.")
endif()

if(FLAGGEMS_BUILD_CTESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
