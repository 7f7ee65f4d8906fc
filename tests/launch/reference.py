"""Triton's own launches of a call, made with `kernel[grid](...)` and none of our launching code."""

import dataclasses
import gc

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from flag_gems.backends import active_backend, device_target
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.device_executor import DeviceExecutor
from flag_gems.runtime.engine import Engine
from flag_gems.runtime.plan import Launch, Resize
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.signature import call_device, call_key
from flag_gems.runtime.specs import DescriptorSpec, ScalarSpec, TensorSpec
from flag_gems.runtime.triton_adapter.gluon import gluon_descriptor
from tests.launch.stand_in import recording

# A collection between two runs of a call could free an old tensor, and so move the second run's buffers.
gc.disable()


def fresh_engine(forced=None, **backend):
    return Engine(DeviceExecutor(dataclasses.replace(active_backend(), **backend)), "cuda", forced)


def empty(*shape, device="cuda:0", dtype=torch.bfloat16):
    return torch.empty(shape, device=device, dtype=dtype)


def on_device(value, device):
    """A case's argument, with a new tensor for each spec."""
    if isinstance(value, TensorSpec):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=device)
    return [on_device(item, device) for item in value] if isinstance(value, list | tuple) else value


def plan_of(op, args, kwargs, forced=None):
    return make_plan(op, args, kwargs, Conditions(device_target(active_backend(), 0), forced=forced or {}))


def triton_launches(op, args, kwargs=None, forced=None):
    """What the next run of this call must launch, down to the addresses of the buffers that it allocates."""
    plan = plan_of(op, args, kwargs or {}, forced)
    _, slots = call_key(op, args, kwargs or {})
    # Once it has every block that it needs, torch's allocator repeats itself.
    previous, launches = None, _record(plan, slots)
    while launches != previous:
        previous, launches = launches, _record(plan, slots)
    assert launches
    return launches


def _record(plan, arguments):
    device = call_device(arguments)
    slots = [*arguments, *(on_device(buffer, device) for buffer in plan.buffers)]
    with recording() as launches, torch.cuda.device(device):
        for step in plan.steps:
            if isinstance(step, Launch):
                values = {name: _value(value, slots) for name, value in step.arguments.items()}
                step.kernel[(step.programs,)](**values, **step.options)
            elif isinstance(step, Resize):
                slots[step.tensor.slot] = on_device(step.tensor, device)
    return launches


def _value(spec, slots):
    match spec:
        case TensorSpec(shape, strides, _, slot, offset):
            return slots[slot].as_strided(shape, strides, slots[slot].storage_offset() + offset)
        case DescriptorSpec(tensor, swizzle=int(swizzle)):
            return gluon_descriptor(_value(tensor, slots), *spec.geometry, swizzle)
        case DescriptorSpec(tensor, block, ragged=True):
            return TensorDescriptor(_value(tensor, slots), *spec.geometry)
        case DescriptorSpec(tensor, block):
            return TensorDescriptor.from_tensor(_value(tensor, slots), list(block))
        case ScalarSpec(slot, kind):
            return kind(slots[slot])
    return spec
