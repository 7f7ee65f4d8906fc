"""Makes real tensors for a call that is known only by its shapes, and checks results before timing them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.baselines import BASELINES
from flag_gems.runtime.baseline import Call
from flag_gems.runtime.engine import Engine, Refusal
from flag_gems.runtime.registry import Op
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.specs import ALIGNMENT, TensorSpec
from flag_gems.runtime.torch_adapter import tree_leaves, uses_tf32
from flag_gems.toolkit.comparer import TF32_STEP, Rounding, difference

# Real tensors for a call that is known only by its shapes.

_SEED = 0


def scratch_arguments(workload: Workload, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    """New tensors with the same values each time, and torch's generator in the same state after them."""
    args, kwargs = random_arguments(workload, device)
    BASELINES[workload.op.name].make_valid(*args, **kwargs)
    return args, kwargs


def random_arguments(workload: Workload, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    """As `scratch_arguments`, with no care for what must be more than random."""
    torch.default_generator.manual_seed(_SEED)
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(_SEED)  # `torch.manual_seed` would seed every device.
    args = [_real(value, device) for value in workload.case.args]
    kwargs = {name: _real(value, device) for name, value in workload.case.kwargs.items()}
    return args, kwargs


def _real(value: Any, device: torch.device) -> Any:
    if isinstance(value, list | tuple):
        return [_real(item, device) for item in value]
    if not isinstance(value, TensorSpec):
        return value
    offset = value.start % ALIGNMENT // value.dtype.itemsize
    storage = torch.empty(offset + value.span, dtype=value.dtype, device="cpu" if value.on_host else device)
    if value.dtype.is_floating_point and value.dtype.itemsize == 1:
        storage.copy_(torch.randn(storage.shape, device=storage.device))  # FP8 has no `normal_`.
    elif value.dtype.is_floating_point:
        storage.normal_()  # Zeros draw less power, and so run faster than real data does.
    elif value.dtype == torch.bool:
        storage.bernoulli_(0.9)
    else:
        storage.zero_()
    return storage.as_strided(value.shape, value.strides, offset)


@contextlib.contextmanager
def torch_settings(workload: Workload) -> Iterator[None]:
    """Those under which the call was recorded."""
    with contextlib.ExitStack() as stack:
        if workload.tf32 != uses_tf32():
            # torch raises once its two ways to set this disagree, so the script's own way is used.
            matmul = torch.backends.cuda.matmul
            try:
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("high" if workload.tf32 else "highest")
            except RuntimeError:
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "tf32" if workload.tf32 else "ieee"
        yield


# Checks an implementation's results before it is timed.

Binder = Callable[..., Call]
"""From the op's arguments to a call that computes it."""

# A model's shapes are too large for fp64, so PyTorch's own result stands for the exact one. Both sides round.
_ROUNDINGS = 2
# Sums of 100,000 terms in fp32 differ by their order alone, by hundreds of its steps.
_FP32_STEP = 2.0**-14


class WrongResult(Exception):
    """The message says by how much."""


class Refused(Exception):
    """The engine would leave this call to PyTorch, so there is no kernel of ours to measure."""


def on_triton(engine: Engine, op: Op) -> Binder:
    """Calls that run the engine's kernels or raise. They never fall back."""

    def bind(*args: Any, **kwargs: Any) -> Call:
        def call() -> Any:
            program, slots = engine.look_up(op, args, kwargs, weighs_speed=False)
            if isinstance(program, Refusal):
                raise Refused(program.reason)
            return program(slots)

        return call

    return bind


class Check:
    """Holds the right results for one workload: PyTorch's, or the baseline's exact ones."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        baseline = BASELINES[workload.op.name]
        args, kwargs = scratch_arguments(workload, device)
        self.is_random = baseline.is_random(*args, **kwargs)
        if self.is_random:
            results = workload.op.reference(*args, **kwargs)
        elif baseline.exact:
            results = baseline.exact(*args, **kwargs)
        else:
            results = baseline.bind(baseline.stock, *args, **kwargs)()
        self._wanted = baseline.comparable(_as_tuple(results), *args, **kwargs)
        leaves = tree_leaves(workload.case.args)
        dtypes = [x.dtype for x in leaves if isinstance(x, TensorSpec)]
        least = TF32_STEP if workload.tf32 else _FP32_STEP
        if any(dtype.itemsize == 1 and dtype.is_signed for dtype in dtypes):
            # Quantised operands are exact. The result rounds, as do FP8's sums, which are short of fp32.
            dtypes += [x.dtype for x in self._wanted if x is not None]
            least = TF32_STEP if any(x.itemsize == 1 and x.is_floating_point for x in dtypes) else least
        rounded = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
        step = max([least, *(torch.finfo(dtype).eps for dtype in rounded)])
        self._rounding = Rounding(step, _ROUNDINGS, fused=True)

    def __call__(self, bind: Binder, values: bool = True) -> None:
        """Raises WrongResult. Each check gets its own inputs, since some implementations overwrite them."""
        args, kwargs = scratch_arguments(self._workload, self._device)
        results = _as_tuple(bind(*args, **kwargs)())
        try:
            comparable = BASELINES[self._workload.op.name].comparable(results, *args, **kwargs)
            for place, (got, wanted) in enumerate(zip(comparable, self._wanted, strict=False)):
                if values and wanted is not None and (fault := _difference(got, wanted, self._rounding)):
                    raise WrongResult(f"result {place} {fault}")
        finally:
            # The allocator hands this memory to the next kernel, which would pass without writing it.
            for got in results:
                if got is not None and got.is_floating_point():
                    got.detach().fill_(math.nan)


def _as_tuple(results: Any) -> Sequence[Tensor | None]:
    return (results,) if isinstance(results, Tensor) else tuple(results or ())


def _difference(got: Tensor | None, wanted: Tensor, rounding: Rounding) -> str | None:
    if got is None or got.shape != wanted.shape:
        return f"has shape {None if got is None else tuple(got.shape)}, not {tuple(wanted.shape)}"
    return difference(got, wanted, rounding)
