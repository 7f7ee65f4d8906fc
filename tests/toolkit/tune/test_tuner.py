"""The tuner on a chip whose kernels really run, in the interpreter, and whose timings are made up."""

import dataclasses
import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch

from flag_gems.backends import named_target
from flag_gems.cli import tune as command
from flag_gems.cli.main import main
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import tuning
from flag_gems.runtime.engine import Engine, using_engine
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.runtime.program import KernelFailure
from flag_gems.runtime.registry import Case
from flag_gems.runtime.shapes_file import Workload
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tuning_table import read_table, write_table
from flag_gems.toolkit.measure import clocks
from flag_gems.toolkit.measure.workloads import declared_workloads, selected_ops
from flag_gems.toolkit.tune.contest import Contest
from flag_gems.toolkit.tune.store import Store
from flag_gems.toolkit.tune.tasks import make_tasks, plan_of
from flag_gems.toolkit.tune.tuner import tune
from tests.harness import interpreter_only

pytestmark = [interpreter_only, pytest.mark.filterwarnings("ignore:.*fork")]

CPU = torch.device("cpu")
CHIP = "Made-up Chip"
TARGET = dataclasses.replace(named_target("interpreter"), device_name=CHIP)
SHAPES = Path(__file__).parents[2] / "samples/shapes-v1.yaml"


class Chip:
    """An executor and its clock. A variant takes `cost(variant)` microseconds, and PyTorch takes 100."""

    def __init__(self, cost=lambda variant: 50, fault=lambda variant, results: None, target=TARGET):
        self._executor = InterpreterExecutor(target, guarded=True)
        self.target, self._cost, self._fault = self._executor.target, cost, fault
        self._timing, self.elapsed = False, 0.0

    def program(self, plan, device):
        program, variant = self._executor.program(plan, device), plan.choice.variant

        def run(slots):
            self._taken = self._cost(variant)
            if not self._timing:
                results = program(slots)
                self._fault(variant, results)
                return results

        return run

    def seconds(self, calls):
        self._timing, samples = True, []
        for call in calls:
            self._taken = 100
            call()
            samples.append(self._taken * 1e-6)
        self._timing = False
        return samples


def norms(*widths):
    def workload(width):
        x, weight = TensorSpec.dense((2, width), torch.float32), TensorSpec.dense((width,), torch.float32)
        return Workload(OPS["rms_norm"], Case(f"width {width}", (x, None, weight, 1, 1e-5, False)))

    return make_tasks(map(workload, widths), TARGET)[0]


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(clocks, "_MOST_ROUNDS", 5)
    return tuning.user_table_path(CHIP)


def run(tasks, chip=None, **options):
    chip = chip or Chip()
    return tune(tasks, Contest(chip, CPU, chip), Store(tuning.user_table_path(CHIP), CHIP), **options)


def is_(variant, wanted):
    return dataclasses.asdict(variant) == wanted


@pytest.mark.parametrize(("microseconds", "winner"), [(40, 2), (49.8, 0)])
def test_planners_get_the_fastest_variant_unless_its_lead_is_noise(microseconds, winner, path):
    (task,) = norms(64)
    chip = Chip(lambda variant: microseconds if is_(variant, task.variants[2]) else 50)
    (outcome,) = run([task], chip).outcomes
    assert (outcome.timed, outcome.heuristic_microseconds) == (len(task.variants), 50)
    saved = read_table(path).ops["rms_norm"][task.shape_class]
    assert (saved.microseconds, saved.native_microseconds) == (40 if winner else 50, 100)
    plan = Engine(chip, "cpu").plan(task.workload.op, task.workload.case.args, {}, CPU, weighs_speed=False)
    assert plan.choice.measured and is_(plan.choice.variant, task.variants[winner])


def test_a_fast_variant_that_is_wrong_or_does_not_fit_never_wins():
    (task,) = norms(64)
    wrong, unfit = task.variants[1:3]

    class Faulty(Chip):
        def program(self, plan, device):
            if is_(plan.choice.variant, unfit):
                raise KernelFailure("out of shared memory")
            return super().program(plan, device)

    chip = Faulty(
        lambda variant: 50 if is_(variant, task.variants[0]) or not is_(variant, wrong) else 1,
        lambda variant, results: results[0][1].zero_() if is_(variant, wrong) else None,
    )
    (outcome,) = run([task], chip).outcomes
    assert outcome.entry.variant == task.variants[0]
    assert [str(wrong) in fault for fault in outcome.faults] == [True]
    assert outcome.dropped == [f"{unfit}: a kernel did not compile or fit"]


def test_a_check_that_the_heuristic_fails_too_prunes_nothing():
    (task,), chip = norms(64), Chip()
    task = dataclasses.replace(task, variants=task.variants[:3])
    objections = ["spill: 8 bytes", "spill: 4 bytes", "width: narrow loads"]
    outcome = Contest(chip, CPU, chip).run(task, objections, out_of_time=lambda: False)
    assert (outcome.timed, outcome.dropped) == (2, [f"{task.variants[2]}: width: narrow loads"])


def test_a_spent_budget_keeps_what_is_done_and_the_next_run_continues(path):
    tasks, clock = norms(16, 32, 64), [0.0]

    def spend(summary):
        clock[0] = 6.0 * len(summary.outcomes)

    first = run(tasks, budget=10, now=lambda: clock[0], on_progress=spend)
    assert (len(first.outcomes), first.remaining, len(read_table(path).ops["rms_norm"])) == (2, 1, 2)
    second = run(tasks)
    assert ([o.case for o in second.outcomes], second.already_tuned, second.remaining) == (["width 64"], 2, 0)
    run(tasks[:1], Chip(lambda variant: 7), again=True)
    assert [entry.microseconds for entry in read_table(path).ops["rms_norm"].values()] == [7, 50, 50]


def test_too_little_memory_skips_one_class_and_a_dead_device_ends_the_run(monkeypatch):
    def fault(variant, results):
        if results[0].shape[1] == 16:
            raise torch.OutOfMemoryError
        if results[0].shape[1] == 64:
            monkeypatch.setattr(torch.cpu, "synchronize", lambda: fault(variant, results))
            raise RuntimeError("an illegal memory access\nand advice")

    summary = run(norms(16, 32, 64, 128), Chip(fault=fault))
    skipped, tuned, fatal = summary.outcomes
    assert skipped.skipped and not skipped.faults and tuned.entry and summary.remaining == 1
    assert fatal.faults[0].endswith("}: an illegal memory access")
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: None)
    resumed = run(norms(32, 64, 128), Chip(fault=fault))
    assert [task.workload.case.label for task in resumed.passed_over] == ["width 64"]
    assert [outcome.case for outcome in resumed.outcomes] == ["width 128"]


def test_a_class_at_which_the_process_died_goes_last_and_is_then_passed_over():
    def die():
        run(norms(16), Chip(fault=lambda variant, results: os._exit(9)))

    def after_a_death(tasks, **options):
        (process := multiprocessing.get_context("fork").Process(target=die)).start()
        process.join()
        assert process.exitcode == 9
        return run(tasks, **options)

    clock = [0]
    spend = {
        "budget": 1,
        "now": lambda: clock[0],
        "on_progress": lambda s: clock.insert(0, 2 * len(s.outcomes)),
    }
    assert [outcome.case for outcome in after_a_death(norms(16, 32), **spend).outcomes] == ["width 32"]
    assert len(after_a_death(norms(16, 32)).passed_over) == 1


def test_entries_outlive_an_upgrade_and_those_that_it_voids_go_first(path):
    tasks = norms(16, 32, 64)
    run(tasks[1:])
    table = read_table(path)
    entries, changed = table.ops["rms_norm"], tasks[2].shape_class
    entries[changed] = dataclasses.replace(entries[changed], libraries={"torch": "1.0"})
    write_table(dataclasses.replace(table, flag_gems="0.0.1"), path)
    assert [outcome.case for outcome in run(tasks).outcomes] == ["width 64", "width 16"]
    assert read_table(path).ops["rms_norm"][tasks[1].shape_class] == entries[tasks[1].shape_class]


def test_a_corrupt_table_is_set_aside_not_lost(path, caplog):
    path.parent.mkdir(parents=True)
    path.write_text("{ half a table")
    run(norms(16))
    assert path.with_suffix(".old").read_text() == "{ half a table"
    assert len(read_table(path).ops["rms_norm"]) == 1
    assert "not JSON" in caplog.text
    path.write_text("{ another")
    run(norms(16))
    assert [path.with_suffix(x).read_text() for x in (".old", ".old1")] == ["{ half a table", "{ another"]


def _tune_as_rank(rank, log):
    summary = run(norms(16, 32 << rank % 2))
    log.put([outcome.case for outcome in summary.outcomes])


def test_eight_ranks_share_the_work_and_lose_none(path):
    forks = multiprocessing.get_context("fork")
    log = forks.SimpleQueue()
    ranks = [forks.Process(target=_tune_as_rank, args=(rank, log)) for rank in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 8
    assert sorted(case for _ in ranks for case in log.get()) == ["width 16", "width 32", "width 64"]
    assert len(read_table(path).ops["rms_norm"]) == 3


def test_waiting_for_another_tuner_counts_against_the_budget(path):
    with Store(path, CHIP).held(0):
        summary = run(norms(16), budget=0.05)
    assert (summary.outcomes, summary.remaining) == ([], 1)


def test_ops_take_turns_and_each_variant_plans_as_itself():
    target = named_target("sm_90")
    ops = selected_ops(None)
    tasks, declined = make_tasks(declared_workloads(ops, [torch.bfloat16], "full"), target)
    assert not declined
    for heavy in (True, False):
        turns = [task.workload.op.name for task in tasks if task.workload.op.heavy == heavy]
        first_turn = [op.name for op in ops if op.heavy == heavy]
        assert turns[: len(first_turn)] == first_turn
    assert sorted(tasks, key=lambda task: not task.workload.op.heavy) == tasks
    for task in tasks[::5]:
        for variant in filter(None, task.variants):
            assert is_(plan_of(task.workload, target, variant).choice.variant, variant)


@pytest.mark.parametrize("op", ["fused_experts", "trained_experts", "native_layer_norm"])
def test_a_variant_is_forced_only_where_its_entry_will_apply(op):
    """These plans choose several tiles, and one does not fit them all."""
    target = named_target("sm_90")

    def tiles(plan):
        return [(x.options, [v for name, v in x.arguments.items() if name.isupper()]) for x in plan.launches]

    tasks, _ = make_tasks(declared_workloads(selected_ops([op]), [torch.bfloat16], "full"), target)
    for task in tasks:
        heuristic, *others = (tiles(plan_of(task.workload, target, variant)) for variant in task.variants)
        assert heuristic == tiles(plan_of(task.workload, target))
        assert any(other != heuristic for other in others)


def test_other_processes_compile_the_variants_and_the_audit_prunes_them(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    target = dataclasses.replace(named_target("sm_90"), device_name=CHIP)
    x = TensorSpec.dense((16, 128), torch.float16)
    (task,), _ = make_tasks([Workload(OPS["mm"], Case("small", (x, x.transpose(0, 1))))], target)
    too_large = task.variants[0] | {"stages": 40}
    task = dataclasses.replace(task, variants=[task.variants[0], too_large])
    (outcome,) = run([task], Chip(target=target), jobs=1).outcomes
    assert outcome.timed == 1 and outcome.dropped[0].startswith(f"{too_large}: fit:")
    assert len(list((tmp_path / "triton").glob("*/gemm.cubin"))) == 2


@pytest.fixture
def on_a_device(monkeypatch):
    """`flaggems tune` takes the made-up chip for a real one."""
    chip = Chip(lambda variant: 125)
    monkeypatch.setattr(command, "active_backend", lambda: type("Backend", (), {"interpreted": False}))
    monkeypatch.setattr(clocks, "device_clock", lambda device: chip)
    with using_engine(Engine(chip, "cpu")):
        yield


def test_the_command_tunes_recorded_shapes_and_says_where_pytorch_wins(on_a_device, path, capsys):
    assert main(["tune", "--shapes", str(SHAPES), "--op", "rms_norm"]) == 0
    out = capsys.readouterr().out
    assert out.splitlines()[1].split()[-4:] == ["125.0", "1.00x", "0.80x", "PyTorch"]
    assert str(path) in out
    assert main(["tune", "--shapes", str(SHAPES), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["table"], found["already_tuned"]) == (1, str(path), 1)
    assert [(one["op"], one["entry"]["native_microseconds"]) for one in found["classes"]] == [("mm", 100)]


def test_a_cache_that_cannot_be_written_costs_a_warning(on_a_device, path, capsys, caplog):
    Path(os.environ["FLAGGEMS_CACHE_DIR"]).write_text("a file, so no folder can be made here")
    assert main(["tune", "--shapes", str(SHAPES), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["table"], len(found["classes"])) == (None, 2)
    assert sum("will not be saved" in message for message in caplog.messages) == 1


def test_the_interpreter_makes_a_dry_run_and_keeps_no_timing(capsys):
    assert main(["tune", "--op", "bmm", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    (one,) = found["classes"]
    assert (found["rehearsal"], found["table"]) == (True, None)
    assert (one["timed"], one["entry"], one["heuristic_microseconds"]) == (2, None, None)
    assert not Path(os.environ["FLAGGEMS_CACHE_DIR"]).exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "atention"], "did you mean 'attention'"),
        (["--shapes", "absent.yaml"], "absent.yaml: cannot be read"),
        (["--shapes", str(SHAPES), "--op", "rope"], "has no call that can be tuned"),
    ],
)
def test_a_bad_request_exits_2_and_names_the_cause(arguments, message, capsys):
    assert main(["tune", *arguments]) == 2
    assert message in capsys.readouterr().err
