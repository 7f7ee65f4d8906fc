"""Compiles side by side the kernels that a call and its backward pass will need, and shows the progress."""

import contextlib
import logging
import os
import time
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter import language_lock
from flag_gems.runtime.triton_adapter.compiler import compiled_form, warm_caches

_SECONDS_A_LINE = 5
_LEAST_COMPILE_SECONDS = 0.03
"""Anything quicker came from Triton's cache."""

_met: set[tuple[torch.device, Hashable]] = set()


def compile_together(launches: Iterable[Launch], device: torch.device) -> None:
    """It only fills Triton's caches. A kernel's faults are met again when it is loaded."""
    forms = {(device, compiled_form(launch)): launch for launch in launches}
    new = [launch for form, launch in forms.items() if form not in _met]
    _met.update(forms)

    def compile_one(launch: Launch) -> None:
        with contextlib.suppress(Exception), torch.get_device_module(device).device(device.index or 0):
            warm_caches(launch)

    if len(new) > 1:
        # Threads will do: Triton's passes release the GIL, and ptxas is a process.
        with progress.compiling(len(new)), language_lock, ThreadPoolExecutor(os.cpu_count()) as pool:
            pool.map(compile_one, new)


class Progress:
    def __init__(self) -> None:
        self._kernels, self._seconds, self._shown = 0, 0.0, 0.0

    @contextlib.contextmanager
    def compiling(self, kernels: int) -> Iterator[None]:
        start = time.monotonic()
        yield
        if (seconds := time.monotonic() - start) >= _LEAST_COMPILE_SECONDS * kernels:
            self._kernels, self._seconds = self._kernels + kernels, self._seconds + seconds
        if self._seconds >= self._shown + _SECONDS_A_LINE:
            self._shown = self._seconds
            logging.getLogger("flag_gems").warning(
                "flag_gems: %d kernels compiled so far, in %.0f s. Triton keeps them for the next run.",
                self._kernels,
                self._seconds,
            )


progress = Progress()
