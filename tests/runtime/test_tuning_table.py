import dataclasses
import io
import json
import types
from pathlib import Path

import pytest
import torch
import triton

import flag_gems
from flag_gems.backends import detection, device_target, named_target
from flag_gems.backends.catalog import catalog
from flag_gems.dispatch import report
from flag_gems.ops.catalog import OPS
from flag_gems.ops.norm.ops import attempt_rms_norm
from flag_gems.runtime import policy, tuning
from flag_gems.runtime.engine import Engine, Refusal, using_engine
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.program import KernelFailure
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tuning_table import Entry, read_table, write_table

SAMPLE = Path(__file__).parents[1] / "samples/tuning-table-v1.json"
CHIP = "Made-up Chip"
TARGET = dataclasses.replace(named_target("sm_90"), device_name=CHIP, needs_evidence=True)
SQUARE = (TensorSpec.dense((4096, 4096), torch.bfloat16),) * 2


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path / "shipped")


def planned(op="mm", args=SQUARE, target=TARGET, weighs_speed=False, differentiated=False, **forced):
    engine = Engine(InterpreterExecutor(target), "cpu", forced)
    return engine.plan(OPS[op], args, {}, torch.device("cpu"), weighs_speed, differentiated)


def untuned(op="mm", args=SQUARE):
    return planned(op, args, named_target("sm_90")).choice


def others(choice):
    return [variant for variant in dict.fromkeys(choice.candidates()) if variant != choice.variant]


def save(shape_class, shipped=False, header=None, **entries):
    path = tuning.SHIPPED / tuning.table_name(CHIP) if shipped else tuning.user_table_path(CHIP)
    path.parent.mkdir(parents=True, exist_ok=True)
    ops = {op: {shape_class: entry} for op, entry in entries.items()}
    write_table(dataclasses.replace(tuning.empty_table(CHIP), ops=ops, **(header or {})), path)
    return path


def entry(variant, ours=100, native=200):
    return Entry(dataclasses.asdict(variant), ours, native)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_read_however_it_was_saved_and_written_back_alike(encoding, tmp_path):
    (tmp_path / "saved.json").write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    table = read_table(tmp_path / "saved.json")
    (found,) = table.ops["mm"].values()
    assert (table.chip, found.variant["block_n"], found.native_microseconds) == (CHIP, 128, 200)
    write_table(table, tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == SAMPLE.read_text()


def test_a_write_that_fails_leaves_the_old_table(monkeypatch):
    path = save("class", mm=entry(untuned().variant))
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_table(tuning.empty_table(CHIP), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_the_users_table_comes_before_the_shipped_one():
    choice = untuned()
    users, shipped, *_ = others(choice)
    save(choice.shape_class, mm=entry(users))
    save(choice.shape_class, shipped=True, mm=entry(shipped))
    assert planned().choice.variant == users


def test_a_variant_that_is_wrong_for_the_call_passes_to_the_shipped_table():
    choice = untuned()
    save(choice.shape_class, mm=entry(dataclasses.replace(choice.variant, block_m=7)))
    save(choice.shape_class, shipped=True, header={"flag_gems": "0.0.1"}, mm=entry(others(choice)[0]))
    assert planned().choice.variant == others(choice)[0]


def test_an_entry_serves_its_own_op_and_chip_and_no_forced_call():
    choice = untuned()
    save(choice.shape_class, mm=entry(others(choice)[0]))
    assert planned().choice.measured
    assert not planned("addmm", (SQUARE[0], *SQUARE)).choice.measured
    assert not planned(target=dataclasses.replace(TARGET, device_name="Other Chip")).choice.measured
    assert not planned(target=named_target("sm_90")).choice.measured
    assert planned(wide=True).choice.variant == choice.variant


@pytest.mark.parametrize("version", ["3.6.0", "3.6.1+git1a2b", "3.6.0+flagtree0.5", "3.6"])
def test_forks_share_the_table_of_their_base_version(version, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    assert tuning.table_name("NVIDIA H100 80GB HBM3") == "nvidia-h100-80gb-hbm3-triton-3.6.json"


def _edited(**changes):
    return lambda data: json.dumps(data | changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: "", "not JSON"),
        (lambda data: json.dumps(data)[:-9], "not JSON"),
        (lambda data: "[]", "not a JSON object"),
        (lambda data: json.dumps(data).replace(": 100,", ": NaN,"), "microseconds is not a number"),
        (_edited(ops={"mm": {"class": 3}}), "mm, class is not"),
        (_edited(format=2), "format: is 2"),
        (_edited(triton="2.0"), "with Triton 2.0"),
        (_edited(chip="made-up chip"), "measured on made-up chip"),
    ],
)
def test_a_corrupt_or_misnamed_table_costs_one_warning(damage, cause, caplog):
    choice = untuned()
    path = save(choice.shape_class, mm=entry(others(choice)[0]))
    path.write_text(damage(json.loads(path.read_text())))
    assert [planned().choice.variant for _ in range(2)] == [choice.variant] * 2
    assert planned(weighs_speed=True).reason == policy.NOT_MEASURED
    (warning,) = caplog.messages
    assert str(path) in warning and cause in warning


@pytest.mark.parametrize(("ours", "reason"), [(97.9, False), (98.1, True), (100, True), (110, True)])
def test_auto_takes_a_shape_only_when_ours_is_over_2_percent_ahead(ours, reason):
    choice = untuned()
    save(choice.shape_class, mm=entry(choice.variant, ours, native=100))
    verdict = planned(weighs_speed=True)
    assert (isinstance(verdict, Refusal) and verdict.by_policy) == reason
    assert planned(weighs_speed=False).launches


def test_a_measurement_overrules_the_planners_doubt():
    fp32, trusting = (
        (TensorSpec.dense((4096, 4096), torch.float32),) * 2,
        dataclasses.replace(TARGET, needs_evidence=False),
    )
    assert planned(args=fp32, target=trusting, weighs_speed=True).reason == planned(args=fp32).why_slower
    choice = untuned(args=fp32)
    save(choice.shape_class, mm=entry(choice.variant))
    assert planned(args=fp32, target=trusting, weighs_speed=True).launches


@pytest.mark.parametrize(
    ("header", "stamps", "holds"),
    [
        ({"flag_gems": "0.0.1"}, {}, True),
        ({"torch": "1.0"}, {}, False),
        ({"torch": "1.0"}, {"libraries": {"torch": str(torch.__version__)}}, True),
        ({}, {"libraries": {"cudnn": "1"}}, False),
        ({}, {"libraries": {"one that is not there": "1"}}, True),
        ({}, {"kernels": {"gemm": "an older one"}}, False),
    ],
    ids=str,
)
def test_an_upgrade_keeps_the_tiles_and_voids_only_the_verdicts_that_it_touches(
    header, stamps, holds, monkeypatch
):
    monkeypatch.setattr(tuning, "libraries", lambda: {"torch": str(torch.__version__), "cudnn": "2"})
    choice = untuned()
    save(choice.shape_class, header=header, mm=dataclasses.replace(entry(others(choice)[0]), **stamps))
    assert planned().choice.variant == others(choice)[0]
    assert getattr(planned(weighs_speed=True), "reason", None) == (None if holds else policy.NOT_MEASURED)


def test_the_table_of_another_triton_gives_its_tiles_and_no_verdict(monkeypatch):
    choice = untuned()
    with monkeypatch.context() as earlier:
        earlier.setattr(triton, "__version__", "3.0.0")
        save(choice.shape_class, mm=entry(others(choice)[0]))
    assert planned().choice.variant == others(choice)[0]
    assert planned(weighs_speed=True).reason == policy.NOT_MEASURED


@pytest.mark.parametrize(
    ("forward", "backward", "on_triton"), [(110, 200, [False, True]), (90, 400, [True, False])]
)
def test_a_call_that_needs_gradients_is_judged_on_both_passes(forward, backward, on_triton, monkeypatch):
    monkeypatch.setattr(policy, "_HOST_SECONDS_PER_STEP", 0)
    x, weight = torch.randn(4, 64), torch.randn(64)
    choice = untuned("rms_norm", (x, None, weight, 1, 1e-5, False))
    both = {"rms_norm": Entry({}, forward, 100), "rms_norm_backward": Entry({}, backward, 300)}
    save(choice.shape_class, **both)
    with using_engine(Engine(InterpreterExecutor(TARGET), "cpu")):
        results = [
            attempt_rms_norm(x.requires_grad_(grad), [64], weight, weighs_speed=True)
            for grad in (False, True)
        ]
    assert [result is not None for result in results] == on_triton


def test_a_call_with_dropout_goes_to_the_same_side_with_and_without_gradients():
    x = TensorSpec.dense((8, 16, 2048, 64), torch.bfloat16)
    args = (x, x, x, None, 0.1, True, 0.125, "input")
    slower_in_all = {"attention": Entry({}, 90, 100), "attention_backward": Entry({}, 400, 300)}
    save(untuned("attention", args).shape_class, **slower_in_all)
    for differentiated in (False, True):
        assert planned("attention", args, weighs_speed=True, differentiated=differentiated).by_policy


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.is_composite])
def test_a_backward_op_names_its_shape_classes_as_its_forward_does(op):
    def classes(name):
        return {c.label: untuned(name, c.args).shape_class for c in OPS[name].cases(torch.bfloat16)}

    forward, backward = classes(op), classes(f"{op}_backward")
    shared = forward.keys() & backward.keys()
    assert len(shared) > 5
    assert {label: forward[label] for label in shared} == {label: backward[label] for label in shared}


def test_a_tables_variant_that_does_not_fit_gives_way_to_the_heuristic():
    args = (torch.randn(4, 64), None, torch.randn(64), 1, 1e-5, False)
    choice, tried = untuned("rms_norm", args), []
    save(choice.shape_class, rms_norm=entry(others(choice)[0]))

    class Small(InterpreterExecutor):
        def program(self, plan, device):
            tried.append(plan.choice.variant)
            if plan.choice.variant != choice.variant:
                raise KernelFailure("out of shared memory")
            return super().program(plan, device)

    program, slots = Engine(Small(TARGET), "cpu").look_up(OPS["rms_norm"], args, {}, weighs_speed=False)
    torch.testing.assert_close(program(slots)[0], OPS["rms_norm"].reference(*args)[0])
    assert tried == [others(choice)[0], choice.variant]


@pytest.mark.parametrize(("tuned", "said"), [(False, "`flaggems tune`"), (True, "tuned for Made-up Chip")])
def test_the_report_says_whether_the_chip_has_a_table(tuned, said, monkeypatch):
    properties = types.SimpleNamespace(name=CHIP, major=9, minor=0)
    cuda = types.SimpleNamespace(current_device=lambda: 0, get_device_properties=lambda index: properties)
    backend = catalog().backend("nvidia-cuda133")
    monkeypatch.setattr(report, "active_backend", lambda: backend)
    for module in (report, detection):
        monkeypatch.setattr(module, "device_module", lambda backend: cuda)
    assert device_target(backend, 0).device_name == CHIP
    if tuned:
        save("class", mm=entry(untuned().variant))
    with using_engine(Engine(InterpreterExecutor(TARGET), "cpu")):
        flag_gems.report(text := io.StringIO())
    assert said in text.getvalue()
    assert ("no tuning table" in text.getvalue()) != tuned
