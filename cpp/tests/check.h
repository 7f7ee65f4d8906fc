#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>

// Unlike `assert`, it holds in a Release build.
inline void check(bool holds, std::source_location at = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: failed in %s\n", at.file_name(), at.line(), at.function_name());
  std::abort();
}
