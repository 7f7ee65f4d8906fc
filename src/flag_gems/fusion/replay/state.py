"""Whether replay is on, what it holds, and what `report()` says of it."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from flag_gems.backends import active_backend
from flag_gems.fusion.replay.pool import Pool
from flag_gems.fusion.replay.recorder import CudaRecorder, Recorder
from flag_gems.fusion.replay.small_layers import SmallLayers
from flag_gems.runtime import calls, policy, stats, torch_adapter
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.threads import other_threads_use_torch

REPLAYED = "replayed"
NO_ROOM = "too little memory is free for a pool of graphs"
EXHAUSTED = "the device ran out of memory"

is_on = False
recorder: type[Recorder] = CudaRecorder
lock = threading.RLock()
"""Held from a graph's copying in to its copying out."""
holders: weakref.WeakSet[Any] = weakref.WeakSet()
"""Each has graphs, and a `release()` that drops them."""
outcomes: collections.Counter[tuple[str, str]] = collections.Counter()
"""Calls, by the class of their module and by `REPLAYED` or the reason why not."""
stats.on_reset.append(outcomes.clear)
small_layers = SmallLayers()
patience = 2
"""The eager calls before a layer is recorded. It doubles when graphs are dropped, as at a block's end."""

_pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()
_recorded_under: tuple[Any, Any] = (None, None)
_halted: str | None = None


class _Thread(threading.local):
    fuses_decoding: bool | None = None
    """While a step of decoding is prepared for its graph: whether its layers are worth capturing."""


thread = _Thread()


@contextlib.contextmanager
def decoding(fuses: bool) -> Iterator[None]:
    thread.fuses_decoding = fuses
    try:
        yield
    finally:
        thread.fuses_decoding = None


def turn(on: bool) -> None:
    global is_on, small_layers
    if on and (reason := why_unsupported()):
        calls.turn_off("replay", reason, by_policy=True)
        on = False
    is_on, small_layers = on, small_layers if on == is_on else SmallLayers()
    if not on and release():
        torch.cuda.empty_cache()


def why_unsupported() -> str | None:
    if recorder is not CudaRecorder:
        return None
    if active_backend().vendor != "nvidia":
        return "CUDA graphs need an NVIDIA device"
    missing = torch_adapter.missing_for_replay
    return f"torch {torch.__version__} has no {missing[0]}" if missing else None


def takes_small_layers() -> bool:
    return is_on and torch.is_grad_enabled() and not _halted and small_layers.take()


def release() -> bool:
    """Returns whether there were graphs. A pass that awaits its backward pass keeps its own."""
    global patience
    had_graphs = bool(_pools)
    patience *= 1 + had_graphs
    _pools.clear()
    for holder in list(holders):
        holder.release()
    return had_graphs


def halt(reason: str) -> None:
    """Until the next `enable()`."""
    global _halted
    _halted = reason
    release()


def _on_exhaustion() -> None:
    if _pools:
        halt(EXHAUSTED)


def pool_for(owner: Hashable, device: torch.device) -> Pool:
    """It lasts as long as one of its graphs."""
    if (pool := _pools.get((owner, device))) is None:
        recorder.watch_memory(_on_exhaustion)
        pool = _pools[owner, device] = Pool(recorder(device))
    return pool


def existing_pool(owner: Hashable, device: torch.device) -> Pool | None:
    return _pools.get((owner, device))


def why_not_now() -> str | None:
    """Why no graph may be replayed, whatever it computes."""
    global _recorded_under, _halted
    evidence = current_engine().evidence
    if _recorded_under[0] is not calls.settings or _recorded_under[1] is not evidence:
        release()  # Their kernels were chosen under other settings.
        _recorded_under, _halted = (calls.settings, evidence), None
    if _halted:
        return _halted
    if calls.settings.record:
        return "record=True logs each call"
    if torch_adapter.dispatch_mode_count():
        return "a dispatch mode must see each call"
    if torch.is_anomaly_enabled():
        return "anomaly detection checks each call"
    return "the script is recording a graph of its own" if recorder.is_recording() else None


def why_not_record(device: torch.device, needed: int = 0) -> str | None:
    # Their random draws, and any wait for the whole device, would fail during a capture.
    if torch_adapter.current_graph_task() == -1 and other_threads_use_torch():
        return "another thread is using PyTorch"
    return None if has_room(device, needed) else NO_ROOM


def has_room(device: torch.device, needed: int = 0) -> bool:
    return recorder.free_share(device, needed) >= policy.LEAST_FREE_MEMORY_SHARE


def has_pools() -> bool:
    return bool(_pools)


def kernel_choices() -> tuple[Any, ...]:
    """PyTorch's settings that choose kernels, and that Dynamo keeps no guard on."""
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *attention, cuda.matmul.allow_bf16_reduced_precision_reduction
