#!/usr/bin/env bash
# Makes a venv with the right Python and hands the rest to flaggems-setup. See docs/install.md.
set -euo pipefail

usage() {
  cat <<'END'
usage: ./setup.sh [BACKEND] [--index NAME=LOCATION]... [--demo [ARGS] | --test [ARGS]]
       ./setup.sh --list

Installs flag_gems and a backend into .venv. With no BACKEND it keeps the one that is there, else
detects one, else takes cpu-interpreter.

  --demo    then train a small Llama; ARGS go to examples/train_llama.py
  --test    then run the tests; ARGS go to pytest
  --index   take the index 'vendor' or 'pypi' from a mirror's URL or a folder of wheels
  --list    show the backends

  COMPILER        flagtree or triton; default: triton with --demo and --test, else flagtree if offered
  ENABLE_CPP      1 also builds the C++ layer, and turns it on for --demo and --test
  FLAGGEMS_VENV   the venv's folder
END
}

fail() {
  printf 'setup.sh: %s\n' "$1" >&2
  exit "${2:-1}"
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=${FLAGGEMS_VENV:-$root/.venv}
[[ $venv == /* ]] || venv=$PWD/$venv
backend='' action=install extras='' indexes=()
while (($#)); do
  case $1 in
    -h | --help) usage; exit ;;
    --list) action=list ;;
    --demo) action=demo extras=,demo; shift; break ;;
    --test) action=test extras=,test,lint; shift; break ;;
    --index) (($# > 1)) || fail "--index needs NAME=LOCATION" 2; indexes+=("--index=$2"); shift ;;
    --index=*) indexes+=("$1") ;;
    -*) fail "unknown option $1; see --help" 2 ;;
    *) [[ -z $backend ]] || fail "name one backend, not $backend and $1" 2; backend=$1 ;;
  esac
  shift
done
[[ $(uname) == Linux ]] || fail "Triton runs only on Linux; use WSL or a container"
[[ ${ENABLE_CPP:=0} == [01] ]] || fail "ENABLE_CPP is '$ENABLE_CPP'; it must be 0 or 1" 2
[[ -z $extras ]] || export COMPILER=${COMPILER:-triton}

tools=${XDG_CACHE_HOME:-$HOME/.cache}/flag_gems/uv
find_uv() { PATH=$PATH:$HOME/.local/bin:$HOME/.cargo/bin:$tools/bin command -v uv; }
if ! uv=$(find_uv); then
  echo "Installing uv into $tools" >&2
  python3 -m pip install --quiet --upgrade --target "$tools" uv 2>/dev/null ||
    { python3 -m venv "$tools" && "$tools/bin/pip" install --quiet uv; } ||
    { curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$tools/bin sh >&2; } || true
  uv=$(find_uv) || fail "could not install uv; put it on PATH and run this again"
fi

# Prints an installed Python that meets one of the requests, else the first request for uv to download.
# pyenv's shims run only the selected version, so its versions are searched directly.
find_python() {
  local request folder search=$PATH
  for folder in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin; do search+=:$folder; done
  for request; do
    PATH=$search "$uv" python find --system --no-project "$request" 2>/dev/null && return
  done
  echo "$1"
}

# Runs one of the project's modules, whether or not the venv is ready.
run_module() {
  local python=("$venv/bin/python")
  "${python[@]}" -c 'import packaging, rich, yaml, filelock' 2>/dev/null ||
    python=("$uv" run --quiet --no-project --isolated --python "$(find_python '>=3.10')"
      --with filelock --with packaging --with pyyaml --with rich python)
  PYTHONPATH=$root/src "${python[@]}" -m "$@"
}

if [[ $action == list ]]; then
  run_module flag_gems.cli.setup --list
  exit
fi

version=''
if [[ -e $venv/pyvenv.cfg ]]; then
  version=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())') ||
    fail "the Python of $venv does not run; delete that folder and run this again"
fi
choice=$(run_module flag_gems.cli.bootstrap "$venv" "$backend" "$version")
read -ra choice <<<"$choice"
if ((ENABLE_CPP)); then
  cmake_backend=$(run_module flag_gems.cli.cpp_backend "${choice[0]}")
  cxx=${CXX:-c++}
  command -v "${cxx%% *}" >/dev/null || fail "ENABLE_CPP=1 needs a C++20 compiler, and $cxx is not on PATH" 2
fi
[[ -n $version ]] || "$uv" venv --quiet --no-project --python "$(find_python "${choice[@]:1}")" "$venv"

(cd "$root" && "$uv" pip install --quiet --python "$venv/bin/python" --editable ".[tools$extras]")
PATH=$(dirname "$uv"):$PATH "$venv/bin/flaggems-setup" "${choice[0]}" ${indexes[@]+"${indexes[@]}"}
if [[ $action == test ]]; then
  # They name torch, and through it Triton, which would replace a vendor's builds.
  "$uv" pip install --quiet --python "$venv/bin/python" --no-deps accelerate bitsandbytes peft
fi
if ((ENABLE_CPP)); then
  echo "Building the C++ layer" >&2
  "$uv" pip install --quiet --python "$venv/bin/python" 'scikit-build-core>=0.11' 'cmake>=3.25' ninja pybind11
  "$uv" pip install --quiet --python "$venv/bin/python" --no-build-isolation "$root/cpp" \
    -C cmake.define.FLAGGEMS_BUILD_C_EXTENSIONS=ON -C "cmake.define.FLAGGEMS_BACKEND=$cmake_backend"
  echo "The C++ layer is installed; USE_C_EXTENSION=1 turns it on."
  export USE_C_EXTENSION=${USE_C_EXTENSION:-1}
fi
[[ $action != install ]] || exit 0

# Vendors' scripts are not written for strict mode, and they read the positional parameters.
activate() { . "$venv/bin/activate"; }
set +euo pipefail
activate
if [[ $action == demo ]]; then
  exec "$venv/bin/python" "$root/examples/train_llama.py" "$@"
fi
cd "$root" && exec "$venv/bin/python" -m pytest -n 2 "$@"
