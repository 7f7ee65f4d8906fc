"""Where the H100's table gives us a call, from plans alone."""

import dataclasses

import pytest
import torch
import triton

from benchmark import attention_table
from flag_gems.backends import named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import policy, tuning
from flag_gems.runtime.engine import Engine, Refusal
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tuning_neighbours import Neighbours
from flag_gems.runtime.tuning_table import Entry, read_table, write_table
from flag_gems.toolkit.tune.tasks import plan_of

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def install(monkeypatch, tmp_path):
    """Sets the versions of torch and Triton, at first to those that were measured."""

    def install(torch_version, triton_version):
        monkeypatch.setattr(torch, "__version__", torch_version)
        monkeypatch.setattr(triton, "__version__", triton_version)
        monkeypatch.setattr(tuning, "libraries", lambda: {"torch": torch_version})

    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(tmp_path))
    install("2.11.0+cu130", "3.6.0")
    return install


def engine_of(chip, target="sm_90"):
    live = dataclasses.replace(named_target(target), device_name=chip, needs_evidence=True)
    return Engine(InterpreterExecutor(live), "cpu")


def is_ours(call, chip=H100, target="sm_90", training=False):
    op, *args = call
    plan = engine_of(chip, target).plan(OPS[op], args, {}, CPU, weighs_speed=True, differentiated=training)
    assert not isinstance(plan, Refusal) or plan.reason in (policy.NOT_MEASURED, policy.NOT_AHEAD)
    return not isinstance(plan, Refusal)


def dense(*shape, dtype=torch.bfloat16):
    return TensorSpec.dense(shape, dtype)


def rms_norm(rows, width, dtype=torch.bfloat16):
    return "rms_norm", dense(rows, width, dtype=dtype), None, dense(width, dtype=dtype), 1, 1e-5, False


def head(tokens, classes, width=768):
    return "mm", dense(tokens, width), dense(classes, width).transpose(0, 1)


def head_gradient(tokens, classes):
    return "mm", dense(tokens, classes), dense(classes, 768)


def masked_attention():
    x = dense(32, 512, 32, 64).transpose(1, 2)
    return "attention", x, x, x, dense(32, 1, 512, 512), 0.0, False, 0.125, "input"


CALLS = {
    "the measured size": (rms_norm(16384, 4096), True),
    "fewer rows": (rms_norm(5000, 4096), True),
    "more rows": (rms_norm(60000, 4096), True),
    "rows out of reach": (rms_norm(2**17, 4096), False),
    "a width between two wide margins": (rms_norm(1024, 65536), True),
    "a width beside a narrow margin": (rms_norm(2**18, 512), False),
    "a width past the last": (rms_norm(512, 2**18), False),
    "a narrow margin at other rows": (rms_norm(16384, 2048), False),
    "another dtype": (rms_norm(16384, 4096, torch.float32), False),
    "GPT-2's head": (head(8192, 50257), True),
    "GPT-2 XL's head": (head(4096, 50257, 1600), True),
    "a padded vocabulary, which cuBLAS is fast on": (head(8192, 50304), False),
    "the head's gradient": (head_gradient(4096, 50257), True),
    "one too large to repack, which takes other kernels": (head_gradient(16384, 50257), False),
    "a mask without the dropout that slows PyTorch": (masked_attention(), False),
}


@pytest.mark.parametrize("chip", [H100, H200])
@pytest.mark.parametrize("name", CALLS)
def test_a_wide_margin_holds_for_like_calls_on_every_hopper_chip(name, chip):
    call, wanted = CALLS[name]
    assert is_ours(call, chip) == wanted


def test_it_holds_on_no_other_architecture():
    assert not is_ours(head(8192, 50257), "NVIDIA A100", "sm_80")
    assert not is_ours(head(8192, 50257), "NVIDIA B200", "sm_100")


def test_a_wide_margin_over_both_passes_takes_a_call_in_training():
    assert is_ours(rms_norm(16384, 2048), H200, training=True)


@pytest.mark.parametrize(
    ("stack", "wide", "narrow"),
    [
        (("2.11.0+cu130", "3.6.0"), True, True),
        (("2.11.1+cu130", "3.6.0"), True, False),
        (("2.16.0", "3.9.0"), True, False),
        (("2.10.0+cu128", "3.6.0"), False, False),
        (("2.11.0+cu130", "3.5.1"), False, False),
    ],
    ids=str,
)
def test_only_a_wide_margin_outlasts_an_upgrade(stack, wide, narrow, install, monkeypatch):
    monkeypatch.setattr(tuning, "same_kernels", lambda entry, plan: True)
    install(*stack)
    assert (is_ours(rms_norm(16384, 4096)), is_ours(rms_norm(32768, 2048))) == (wide, narrow)
    assert not is_ours(rms_norm(32768, 2048), H200)


def test_only_a_wide_margin_outlasts_an_edit_of_the_kernel(monkeypatch):
    monkeypatch.setattr(tuning, "fingerprint", lambda kernel: "edited")
    assert is_ours(rms_norm(16384, 4096)) and not is_ours(rms_norm(32768, 2048))


@pytest.mark.parametrize("torch_then", ["2.11.0+cu130", "2.10.0"])
def test_the_users_table_overrules_it_however_old(torch_then):
    op, *args = call = head(8192, 50257)
    shape_class = engine_of(H200).plan(OPS[op], args, {}, CPU, weighs_speed=False).shape_class
    ops = {op: {shape_class: Entry({}, 110, 100)}}
    (path := tuning.user_table_path(H200)).parent.mkdir()
    write_table(dataclasses.replace(tuning.empty_table(H200), ops=ops, torch=torch_then), path)
    assert not is_ours(call, H200)


@pytest.mark.parametrize(("classes", "most_planned"), [(50304, 64), (50257, 100)])
def test_ever_new_shapes_are_planned_only_while_some_are_ours(classes, most_planned, monkeypatch):
    engine, planned = engine_of(H100), []
    monkeypatch.setattr(InterpreterExecutor, "program", lambda self, plan, device: plan)
    monkeypatch.setattr(policy, "is_too_small", lambda plan, target: planned.append(plan))
    weight = torch.empty(classes, 768, dtype=torch.bfloat16).T
    for tokens in range(4096, 4196):
        engine.look_up(
            OPS["mm"], (torch.empty(tokens, 768, dtype=torch.bfloat16), weight), {}, weighs_speed=True
        )
    assert len(planned) == most_planned


def test_the_nearest_classes_are_found_in_either_form_of_name():
    among = Neighbours(["16bit rows8 width64", "16bit rows32 width64", "float16[64x4x512] 1 launches2"])
    assert among.of("16bit rows16 width64") == ["16bit rows8 width64", "16bit rows32 width64"]
    assert among.of("16bit rows64 width64") == ["16bit rows32 width64"]
    assert among.of("float16[16x4x512] 1 launches2") == ["float16[64x4x512] 1 launches2"]
    assert among.of("float16[64x8x512] 1 launches2") == among.of("float16[64x4x512] 2 launches2") == []


@pytest.mark.parametrize("path", sorted(tuning.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_every_shipped_entry_still_names_a_class_a_variant_and_kernels(path, planning_gluon):
    """A change that renames one of these must rename it in the table too, or it loses the entry unseen."""
    table, lost = read_table(path), []
    assert path.name == tuning.table_name(table.chip, table.triton)
    for name, entries in table.ops.items():
        cases = {case.label: case for case in OPS[name].cases(torch.bfloat16)}
        cases |= {each.case.label: each.case for each in attention_table.grid() if each.op.name == name}
        for shape_class, entry in entries.items():
            plan = plan_of(Workload(OPS[name], cases[entry.case]), named_target(table.target), entry.variant)
            has_variant = plan.choice is None or entry.match(plan.choice.candidates())
            has_kernels = entry.kernels.keys() <= tuning.kernels_of(plan).keys()
            if not (plan.shape_class == shape_class and has_variant and has_kernels):
                lost.append((name, entry.case))
    assert lost == []
