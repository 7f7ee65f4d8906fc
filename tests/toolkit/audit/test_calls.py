import dataclasses
import importlib
import pkgutil
import re

import pytest
import torch
import triton

import flag_gems.ops
import flag_gems.runtime
import flag_gems.templates
from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.triton_adapter import gluon
from flag_gems.runtime.triton_adapter.compiler import compile_offline, compiled_form
from flag_gems.toolkit.audit.calls import launch_check_call, plan_calls
from flag_gems.toolkit.audit.survey import distinct_kernels, sample
from tests.toolkit.audit.flawed_kernels import copying

SM_90, ASCEND = named_target("sm_90"), named_target("ascend910b")


def calls_for(target, *names, exhaustive=False):
    return list(plan_calls([OPS[name] for name in names or OPS], ["bfloat16"], target, exhaustive))


def test_every_op_declares_cases():
    assert [name for name, op in OPS.items() if not list(op.cases(torch.bfloat16))] == []


@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942", "ascend910b"])
def test_no_target_declines_a_models_call(name):
    assert [f"{call}: {call.decline}" for call in calls_for(named_target(name)) if call.decline] == []


@pytest.mark.parametrize("name", ["sm_80", "gfx942", "ascend910b"])
def test_a_case_in_a_dtype_that_the_target_lacks_is_left_out(name):
    labels = [call.label for call in calls_for(named_target(name), "quantize", "scaled_mm")]
    assert labels and all(label.startswith("INT8") for label in labels)
    assert calls_for(SM_90, "scaled_mm")


def test_the_audit_reaches_every_kernel_in_the_package(planning_gluon):
    functions = {
        value.fn.__name__: value.src
        for package in (flag_gems.ops, flag_gems.templates, flag_gems.runtime)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        if module.name.endswith("kernels")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, triton.JITFunction)
    }
    kernels = distinct_kernels([*calls_for(SM_90), *calls_for(ASCEND), launch_check_call(ASCEND)], SM_90)
    reached, pending = set(), [kernel.launch.kernel for kernel in kernels]
    while pending:
        function = pending.pop()
        if function.fn not in reached:
            reached.add(function.fn)
            named = (function.fn.__globals__.get(word) for word in re.findall(r"\w+", function.src))
            pending += [value for value in named if isinstance(value, triton.JITFunction)]
    assert sorted(functions.keys() - {function.__name__ for function in reached}) == []


def test_every_kernel_is_also_compiled_with_64_bit_indices():
    kernels = [x for x in distinct_kernels(calls_for(ASCEND), ASCEND) if "INDEX" in x.launch.arguments]
    wide = {kernel.name for kernel in kernels if str(kernel.launch.arguments["INDEX"]) == "int64"}
    assert wide == {kernel.name for kernel in kernels}


def test_an_exhaustive_audit_varies_every_case():
    some, every = ({call.label for call in calls_for(SM_90, "rope", exhaustive=x)} for x in (False, True))
    assert "transformers head 64, unaligned" in some
    assert "interleaved, unaligned" in every - some


def test_a_copy_before_the_kernel_shows_in_the_bytes_moved(monkeypatch):
    monkeypatch.setattr(gluon, "CHECKED_VERSION", None)  # The Hopper form also moves a counter.
    calls = {call.label: call for call in calls_for(SM_90, "attention")}
    plain, strided = calls["head 64 length 1024 full"], calls["head 64 length 1024 full, strided"]
    assert plain.moved_bytes == plain.plan.least_bytes
    assert strided.moved_bytes == plain.moved_bytes + 3 * 2 * 16384 * 2048 * 2


def test_a_grid_launched_in_pieces_moves_its_tensors_once():
    (call,) = (call for call in calls_for(ASCEND, "rms_norm") if call.label == "width 128")
    pieces = dataclasses.replace(ASCEND, max_programs=1000)
    (split,) = (call for call in calls_for(pieces, "rms_norm") if call.label == "width 128")
    assert len(split.plan.launches) > len(call.plan.launches)
    assert split.moved_bytes == call.moved_bytes


def test_a_sample_keeps_every_kernel_function():
    kernels = distinct_kernels(calls_for(SM_90), SM_90)
    assert sorted(kernel.name for kernel in sample(kernels, 1)) == sorted({kernel.name for kernel in kernels})
    assert len(sample(kernels, 10**6)) == len(kernels)


def test_launches_have_equal_forms_just_when_triton_compiles_them_alike():
    target = named_target("gfx942")
    first = copying(target, opaque=True)
    changes = ({"size": 8192}, {"size": 77}, {"size": 1}, {"opaque_size": 77}, {"BLOCK": 2048})
    others = [dataclasses.replace(first, arguments={**first.arguments, **change}) for change in changes]
    alike = [compile_offline(other, target).hash == compile_offline(first, target).hash for other in others]
    assert [compiled_form(other) == compiled_form(first) for other in others] == alike
    assert alike == [True, False, False, True, False]
