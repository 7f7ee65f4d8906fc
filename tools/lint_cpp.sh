#!/usr/bin/env bash
# Runs clang-format and clang-tidy on cpp/. Activate a venv that has torch, cmake and those two.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

find cpp/include cpp/src cpp/tests tests/launch/stand_in \( -name '*.cpp' -o -name '*.[ch]' \) -print0 |
  xargs -0 clang-format --style=file:cpp/.clang-format --dry-run --Werror

build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
cmake -S cpp -B "$build" --log-level=WARNING -DFLAGGEMS_BUILD_C_EXTENSIONS=ON \
  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DPython_EXECUTABLE="$(command -v python)" >/dev/null
sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' "$build/compile_commands.json" | sort -u |
  xargs -d '\n' -n 1 -P 2 clang-tidy --quiet --config-file=cpp/.clang-tidy -p "$build"
