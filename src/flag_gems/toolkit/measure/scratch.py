"""Real tensors for a call that is known only by its shapes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from flag_gems.ops.baselines import BASELINES
from flag_gems.runtime.engine import uses_tf32
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.specs import ALIGNMENT, TensorSpec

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
