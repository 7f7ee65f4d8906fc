"""A recorder for the CPU. It tapes ATen's calls and our launches, and reruns them on the same addresses.

As with a CUDA graph, no Python of the model runs again, recording leaves no result, and memory that is freed
meanwhile is handed out again. So a stale input, a baked-in number or an aliased result gives a wrong value.
"""

import functools
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from flag_gems.fusion.replay.recorder import unowned
from flag_gems.runtime import interpreter_executor, stats

_NEED_THE_HOST = ("_local_scalar_dense", "nonzero", "equal", "lift_fresh")


def _address(x):
    return x.untyped_storage().data_ptr()


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and not x.is_meta]


class TapeRecorder:
    free = 1.0
    device_seconds = 1.0
    """For each second of the host's."""

    def __init__(self, device):
        self.blocks = []
        """Each is memory, and a weak reference to the storage that now has it."""

    def allocate(self, like):
        size = like.untyped_storage().nbytes()
        block = next((x for x in self.blocks if len(x[0]) == size and x[1].expired()), None)
        if block is None:
            with torch.inference_mode(False):
                self.blocks.append(block := [torch.empty(size, dtype=torch.uint8), None])
        storage = unowned(block[0]).untyped_storage()
        block[1] = StorageWeakRef(storage)
        return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())

    def record(self, function):
        contents, draws_from = [memory.clone() for memory, _ in self.blocks], torch.get_rng_state()
        tape = _Tape(self)
        try:
            with tape.taping_launches(), tape:
                results = function()
        finally:
            for x, before in reversed(tape.overwritten):
                x.copy_(before)
            for place, (memory, _) in enumerate(self.blocks):
                memory.copy_(contents[place]) if place < len(contents) else memory.fill_(255)
            torch.set_rng_state(draws_from)
        return tape.replay, results

    def wait_for_last_use(self):
        pass

    @classmethod
    def timed(cls, device, function):
        return function(), lambda: (1.0, cls.device_seconds)

    @classmethod
    def free_share(cls, device, needed=0):
        return cls.free

    @staticmethod
    def is_recording():
        return False

    @staticmethod
    def watch_memory(on_exhaustion):
        pass


class _Tape(TorchDispatchMode):
    def __init__(self, recorder):
        super().__init__()
        self._recorder, self._steps, self._is_in_an_op = recorder, [], False
        self.overwritten = []

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), stats.uncounted():
            for step in self._steps:
                step()

    def taping_launches(self):
        interpret = interpreter_executor.interpret

        def launch(*args, **kwargs):
            if not self._is_in_an_op:
                self._steps.append(functools.partial(interpret, *args, **kwargs))
            with _disable_current_modes():
                interpret(*args, **kwargs)

        return mock.patch.object(interpreter_executor, "interpret", launch)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name in _NEED_THE_HOST:
            raise RuntimeError(f"operation not permitted when stream is capturing: {name}")
        tensors = _tensors((args, kwargs))
        if any(type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for x in tensors):
            return NotImplemented
        if op.is_view:
            return op(*args, **kwargs)
        given = set(map(_address, tensors))
        if op._schema.is_mutable:
            self.overwritten += [(unowned(x), x.clone()) for x in _tensors((args[:1], kwargs.get("out")))]
        self._is_in_an_op = True
        results = op(*args, **kwargs)
        self._is_in_an_op = False
        is_empty, made = "empty" in name, []

        def moved(x):
            if x.is_meta or not x.numel() or _address(x) in given:
                made.append(None)
                return x
            own = self._recorder.allocate(x)
            own.untyped_storage().fill_(0) if is_empty else own.untyped_storage().copy_(x.untyped_storage())
            made.append(unowned(own))
            return own

        results = tree_map_only(torch.Tensor, moved, results)
        if op._schema.is_mutable or (any(x is not None for x in made) and not is_empty):
            self._steps.append(functools.partial(_rerun, op, *tree_map(unowned, (args, kwargs)), made))
        return results


def _rerun(op, args, kwargs, made):
    results = [x for x in tree_leaves(op(*args, **kwargs)) if isinstance(x, torch.Tensor)]
    for buffer, x in zip(made, results, strict=True):
        if buffer is not None:
            buffer.copy_(x)
