# FlagGems::flag_gems, for C++ programs, and the package that finds it.
include(CMakePackageConfigHelpers)

add_library(flag_gems SHARED src/embed/flag_gems.cpp)
target_sources(flag_gems PUBLIC FILE_SET HEADERS BASE_DIRS include FILES include/flag_gems/flag_gems.h)
target_compile_definitions(flag_gems PRIVATE "FLAGGEMS_PYTHON=\"${Python_EXECUTABLE}\"")
# Python itself is the program's to bring, so this builds where Python has no shared library.
target_include_directories(flag_gems SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_link_libraries(flag_gems INTERFACE FlagGems::torch $<INSTALL_INTERFACE:Python::Python>)

set(config lib/cmake/FlagGems)
configure_package_config_file(cmake/FlagGemsConfig.cmake.in FlagGemsConfig.cmake INSTALL_DESTINATION ${config})
write_basic_package_version_file(FlagGemsConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS flag_gems EXPORT FlagGemsTargets LIBRARY DESTINATION lib FILE_SET HEADERS DESTINATION include)
install(EXPORT FlagGemsTargets NAMESPACE FlagGems:: DESTINATION ${config})
install(
  FILES cmake/PyTorch.cmake "${PROJECT_BINARY_DIR}/FlagGemsConfig.cmake"
    "${PROJECT_BINARY_DIR}/FlagGemsConfigVersion.cmake"
  DESTINATION ${config})
