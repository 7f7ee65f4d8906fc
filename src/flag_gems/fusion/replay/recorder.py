"""Recording and timing on a device. The tests have a second recorder, which needs none."""

import contextlib
import ctypes
import functools
import gc
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from flag_gems.runtime import torch_adapter

Results = TypeVar("Results")
Times = Callable[[], tuple[float, float] | None]
"""The host's seconds and the device's, once the device has finished."""

_NON_BLOCKING = 1


class Recorder(Protocol):
    """Its graphs share one pool of memory: what one frees while it is recorded, the next may take."""

    def __init__(self, device: torch.device) -> None: ...

    def record(self, function: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        """Calls it but computes nothing. Gives what replays it, and what it returned."""

    def wait_for_last_use(self) -> None:
        """Before the pool is touched, perhaps on another stream than last time."""

    @staticmethod
    def timed(device: torch.device, function: Callable[[], Results]) -> tuple[Results, Times]: ...

    @staticmethod
    def free_share(device: torch.device, needed: int = 0) -> float:
        """Of the device's memory, once that many more bytes are taken."""

    @staticmethod
    def is_recording() -> bool:
        """As when the script makes a graph of its own."""

    @staticmethod
    def watch_memory(on_exhaustion: Callable[[], None]) -> None: ...


_failed: list[torch.cuda.CUDAGraph] = []
"""After a failed capture the allocators still point to the graph, so it must never be freed."""


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # What eager steps left cached is of no use to the pool.
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream, self._last = _new_stream(device), torch.cuda.current_stream(device)
        self._first: torch.cuda.CUDAGraph | None = None
        """Keeps the pool, which would end with its last graph."""

    def record(self, function: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        graph, stream, current = torch.cuda.CUDAGraph(), self._stream, torch.cuda.current_stream(self._device)
        # Beginning a capture writes the seed and offset that running graphs read.
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream), _no_collection(), self._capturing(graph):
                results = function()
        finally:
            current.wait_stream(stream)
        self._first = self._first or graph
        return graph.replay, results

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """`torch.cuda.graph` would collect garbage and empty the cache each time."""
        with torch.inference_mode(False):  # The generator keeps tensors that are made here.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The first error says more.
                self._end(graph)
            raise
        self._end(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
        except RuntimeError:
            _failed.append(graph)
            with contextlib.suppress(RuntimeError):  # Newer releases have done so.
                torch_adapter.cuda_stop_allocating_to_pool(self._device.index, self._pool)
            # Only a capture that ends well takes the generator out of capture mode.
            self._pool, self._first = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph()
            self._stream = _new_stream(self._device)
            with self._capturing(self._first):
                pass
            raise

    def wait_for_last_use(self) -> None:
        if torch_adapter.cuda_raw_stream(self._device.index) != self._last.cuda_stream:
            last, self._last = self._last, torch.cuda.current_stream(self._device)
            self._last.wait_stream(last)

    @staticmethod
    def timed(device: torch.device, function: Callable[[], Results]) -> tuple[Results, Times]:
        stream = torch.cuda.current_stream(device)
        start, began = stream.record_event(torch.cuda.Event(enable_timing=True)), time.perf_counter()
        results = function()
        host, end = time.perf_counter() - began, stream.record_event(torch.cuda.Event(enable_timing=True))
        return results, lambda: (host, start.elapsed_time(end) / 1000) if end.query() else None

    @staticmethod
    def free_share(device: torch.device, needed: int = 0) -> float:
        free, total = torch.cuda.mem_get_info(device)
        return (free - needed) / total

    @staticmethod
    def is_recording() -> bool:
        return torch.cuda.is_current_stream_capturing()

    @staticmethod
    @functools.cache
    def watch_memory(on_exhaustion: Callable[[], None]) -> None:
        torch_adapter.cuda_watch_out_of_memory(lambda *sizes: on_exhaustion())


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same few streams in turn. On a shared one we could record another thread's
    kernels, or point into the cuBLAS workspace of another pool.
    """
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # Makes the context current in this thread.
        if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise RuntimeError(f"cuStreamCreate failed with error {status}")
    return torch.cuda.ExternalStream(handle.value or 0, device)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing some other graph would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def unowned(x: Any) -> Any:
    """The same memory, which the pool may hand out again once `x` is gone. Anything else is given back."""
    if not isinstance(x, Tensor):
        return x
    owned = x.untyped_storage()
    storage = torch_adapter.storage_at(owned.data_ptr(), x.device, owned.nbytes())
    with torch.inference_mode(False):
        return torch.empty(0, dtype=x.dtype, device=x.device).set_(
            storage, x.storage_offset(), x.shape, x.stride()
        )
