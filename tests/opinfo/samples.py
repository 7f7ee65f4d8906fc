"""Turns OpInfo entries into calls to make."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from tests.harness import DEVICE

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool]


@dataclass(frozen=True)
class Sample:
    label: str
    call: Callable[[], object]
    empty: bool = False


@functools.cache
def _database():
    # Importing it would freeze torch's global flags, which other tests set.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def entries(name):
    found = [info for info in _database() if info.name == name]
    assert found, f"op_db has no entry named {name}"
    return found


def _tensors(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _forward(info, sample):
    return info(sample.input, *sample.args, **sample.kwargs)


def _with_gradients(info, sample):
    """The sample's call, with its backward pass if PyTorch has one."""
    leaves = [x for x in _tensors(sample.input, sample.args, sample.kwargs) if x.requires_grad]

    def results():
        return [x for x in _tensors(_forward(info, sample)) if x.requires_grad]

    def call():
        torch.autograd.grad(results(), leaves, upstream, allow_unused=True)

    with contextlib.suppress(Exception):
        if leaves:
            upstream = [(torch.arange(x.numel()) * 7 % 17 / 8 - 1).view(x.shape).to(x) for x in results()]
            call()
            return call
    return functools.partial(_forward, info, sample)


def valid_samples(info, dtype, choose=list):
    if not info.supports_dtype(dtype, DEVICE):
        return
    torch.manual_seed(0)
    grad = info.supports_autograd and dtype in info.supported_backward_dtypes(DEVICE)
    samples = list(info.sample_inputs(DEVICE, dtype, requires_grad=grad and dtype.is_floating_point))
    for number, given in choose(list(enumerate(samples))):
        empty = any(not x.numel() for x in _tensors(given.input))
        for layout in ("", " non-contiguous"):
            sample = given.noncontiguous() if layout else given
            label = f"{info.full_name} {str(dtype)[6:]} #{number}{layout}"
            yield Sample(label, _with_gradients(info, sample), empty)


def error_samples(info):
    if info.error_inputs_func is not None:
        for number, error in enumerate(list(info.error_inputs(DEVICE))):
            yield Sample(
                f"{info.full_name} error #{number}", functools.partial(_forward, info, error.sample_input)
            )
