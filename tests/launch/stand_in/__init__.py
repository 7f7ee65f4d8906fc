"""A stand-in for CUDA: two H100s that record launches, run nothing, and hide their memory from the host.

It is preloaded into a process of its own, where it hides any real driver. PyTorch and Triton are unchanged.
"""

import contextlib
import ctypes
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

_SOURCES = Path(__file__).parent
_ROOT = _SOURCES.parents[2]


def _package_folders(name):
    found = importlib.util.find_spec(name)
    return [Path(folder) for folder in found.submodule_search_locations] if found else []


def build(folder):
    """Compiles the stand-in into `folder`, and returns the environment of a process that runs on it."""
    # The runtime's structures differ between versions, so its header must be the one that torch was built on.
    runtime = [
        h.parent for root in _package_folders("nvidia") for h in root.glob("*/include/cuda_runtime_api.h")
    ]
    if not torch.version.cuda or not runtime:
        pytest.skip("the stand-in needs PyPI's CUDA build of torch")
    driver = _package_folders("triton")[0] / "backends/nvidia/include"
    library = folder / "libcuda.so.1"
    flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    includes = ["-isystem", runtime[0], "-isystem", driver]
    subprocess.run(["cc", *flags, *includes, *_SOURCES.glob("*.c"), "-o", library], check=True)
    hidden = ("CUDA_VISIBLE_DEVICES", "PYTORCH_", "PYTEST_", "TRITON_INTERPRET", "USE_C_EXTENSION")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)} | {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(folder),
        "GEMS_VENDOR": "nvidia",
    }


def run_python(environment, *arguments):
    """Runs Python from the project's root, and returns what it printed. A failure shows all of its output."""
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=_ROOT, capture_output=True, text=True
    )
    if done.returncode:
        pytest.fail(f"exit code {done.returncode}\n{done.stdout}\n{done.stderr}", pytrace=False)
    return done.stdout


@dataclasses.dataclass
class RecordedLaunch:
    kernel: str
    device: int
    stream: int
    grid: list
    block: list
    shared_memory: int
    attributes: list
    parameters: list
    """The bytes of each, in hex."""


def _library():
    library = ctypes.CDLL("libcuda.so.1")
    library.stand_in_stop_recording.restype = ctypes.c_char_p
    return library


@contextlib.contextmanager
def recording():
    """Gives a list that, once the block has ended, holds its launches of Triton kernels."""
    library, launches = _library(), []
    library.stand_in_start_recording()
    try:
        yield launches
    finally:
        lines = library.stand_in_stop_recording().splitlines()
        launches += [RecordedLaunch(**json.loads(line)) for line in lines]


def answer_next_read(data):
    """The next copy from the device to the host gives these bytes."""
    _library().stand_in_answer_next_read(data, ctypes.c_size_t(len(data)))


def answer_counts(size, count):
    """From now on, every lone integer of `size` bytes that the host reads is `count`."""
    _library().stand_in_answer_counts(ctypes.c_size_t(size), ctypes.c_longlong(count))


def be_idle():
    """From now on events show a device that waits for the host. Until then they show a busy one."""
    _library().stand_in_be_idle()


def launch_counts():
    """How many kernels of Triton's, and how many of PyTorch's own, this process has launched.

    A CUDA graph counts as one of PyTorch's each time that it is replayed, and its kernels never do.
    """
    library = _library()
    return library.stand_in_launches(), library.stand_in_native_launches()
