"""`enable(tune=True)` on the stand-in. Its kernels compute nothing, and its clock is made up."""

import io
import types

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.runtime import tuning
from flag_gems.runtime.engine import using_engine
from flag_gems.runtime.tuning_table import read_table
from flag_gems.toolkit.measure import clocks
from flag_gems.toolkit.tune import contest, entry, script_tuner, tasks, tuner
from tests.fusion import handwritten
from tests.launch.reference import empty, fresh_engine
from tests.launch.stand_in import launch_counts, recording

torch.backends.cuda.enable_cudnn_sdp(False)  # It does not start on the stand-in.


class MadeUpClock:
    """A call that launches a kernel of ours takes `ours` microseconds, and any other 100."""

    def __init__(self):
        self.ours, self.elapsed, self.on_timing = 50, 0.0, lambda: None

    def seconds(self, calls):
        self.on_timing()
        samples = []
        for call in calls:
            before, _ = launch_counts()
            call()
            samples.append((self.ours if launch_counts()[0] > before else 100) * 1e-6)
        return samples


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    """Only the heuristic's variant enters, compiled here. Each class takes 10 seconds."""
    clock, task_of = MadeUpClock(), tasks.task_of

    def submit(task):
        return lambda seconds: [None]

    def race(*args, real=contest.Contest._race):
        real(*args)
        clock.elapsed += 10

    def first_variant(*args):
        task = task_of(*args)
        del task.variants[1:]
        return task

    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(clocks, "device_clock", lambda device: clock)
    monkeypatch.setattr(clocks, "_MOST_ROUNDS", 5)
    monkeypatch.setattr(contest.Contest, "_race", race)
    monkeypatch.setattr(tasks, "task_of", first_variant)
    monkeypatch.setattr(
        tuner, "Screen", lambda *args: types.SimpleNamespace(submit=submit, close=lambda: None)
    )
    with using_engine(fresh_engine()):
        own = script_tuner.ScriptTuner(now=lambda: clock.elapsed)
        monkeypatch.setattr(entry, "_tuner", lambda: own)
        yield clock


def measured():
    table = read_table(tuning.user_table_path(torch.cuda.get_device_name()))
    return {op: list(classes.values()) for op, classes in table.ops.items()} if table else {}


def step():
    torch.optim.SGD([torch.nn.Parameter(empty(1))]).step()


def multiply(rows=4096):
    """Whether it ran on Triton."""
    before = flag_gems.stats()["mm"].triton
    empty(rows, 4096) @ empty(4096, 4096)
    return flag_gems.stats()["mm"].triton > before


@pytest.mark.parametrize(("ours", "wins"), [(50, True), (99, False), (100, False), (150, False)])
def test_a_verdict_comes_after_the_step_and_a_tie_goes_to_pytorch(clock, ours, wins, capfd):
    clock.ours = ours
    flag_gems.enable(tune=True)
    assert not multiply() and not multiply()
    step()
    assert flag_gems.stats()["mm"].native == 2
    assert multiply() == wins
    assert "Tuning 1/1: mm" in capfd.readouterr().err
    with using_engine(fresh_engine()), flag_gems.use_gems():  # As the next run.
        assert multiply() == wins


def test_the_heaviest_go_first_and_the_budget_holds_for_the_run():
    flag_gems.enable(tune=15)
    for rows in (1024, 8192, *[2048] * 5):
        multiply(rows)
    step()
    step()
    assert [multiply(rows) for rows in (1024, 2048, 8192)] == [False, True, True]
    flag_gems.tune()
    assert multiply(1024)


def test_a_script_with_no_optimizer_and_an_op_with_no_variants():
    flag_gems.enable()
    x = empty(8192, 8192)
    F.mse_loss(x, x)
    flag_gems.tune()
    F.mse_loss(x, x)
    assert (flag_gems.stats()["mse_loss"].native, flag_gems.stats()["mse_loss"].triton) == (1, 1)


def test_only_scratch_tensors_are_touched_and_generators_and_modes_stay():
    flag_gems.enable(tune=True)
    x = empty(4096, 4096)
    x @ x
    torch.manual_seed(7)
    torch.rand(3), torch.rand(3, device="cuda")
    before = torch.get_rng_state(), *torch.cuda.get_rng_state_all()
    with recording() as launches, torch.autocast("cuda", torch.float16), torch.inference_mode():
        flag_gems.tune()
        assert torch.is_autocast_enabled() and torch.is_inference_mode_enabled()
    assert all(map(torch.equal, before, (torch.get_rng_state(), *torch.cuda.get_rng_state_all())))
    address = x.data_ptr().to_bytes(8, "little").hex()
    assert launches and not any(address in value for launch in launches for value in launch.parameters)


def attend(length=2048, dropout_p=0.0):
    before = flag_gems.stats()["attention"].triton
    q = empty(4, 32, length, 64).requires_grad_()
    F.scaled_dot_product_attention(q, q, q, dropout_p=dropout_p, is_causal=True).backward(q.detach())
    return flag_gems.stats()["attention"].triton > before


def test_both_passes_are_measured_though_ours_never_ran_and_dropout_is_not():
    flag_gems.enable(tune=True)
    assert not attend() and not attend(dropout_p=0.1)
    step()
    assert [len(measured()[op]) for op in ("attention", "attention_backward")] == [1, 1]
    assert attend() and not attend(dropout_p=0.1)


def test_the_vendors_plans_count_once_lengths_vary(clock, monkeypatch):
    clock.ours = 150
    monkeypatch.setattr(contest.Contest, "_planning", lambda self, task: 55_000)
    flag_gems.enable(tune=True)
    sides = []
    for length in (2048, 2048, 2032, 2016, 2000):
        sides.append(attend(length))
        step()
    assert sides == [False, False, False, False, True]


def test_nothing_is_measured_during_capture_or_under_deterministic_algorithms():
    flag_gems.enable(tune=True)
    multiply()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step()
    torch.use_deterministic_algorithms(True)
    try:
        step()
        flag_gems.tune()
    finally:
        torch.use_deterministic_algorithms(False)
    flag_gems.disable()
    step()
    assert not measured()
    flag_gems.enable(tune=True)
    step()
    assert multiply()


def test_too_little_memory_means_pytorch_for_now(clock):
    def run_out():
        raise torch.OutOfMemoryError

    clock.on_timing = run_out
    flag_gems.enable(tune=True)
    multiply()
    step()
    assert not multiply() and not measured()


@pytest.mark.parametrize("budget", [0, -1, "60", float("nan")])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(ValueError, match="seconds above 0"):
        flag_gems.enable(tune=budget)


def test_an_op_that_only_falls_back_is_unregistered_until_it_is_measured():
    flag_gems.enable()
    for _ in range(4):
        assert not multiply()
        step()
    flag_gems.report(text := io.StringIO())
    assert flag_gems.stats()["mm"].native == 2 and "unregistered" in text.getvalue()
    flag_gems.tune()
    assert multiply()
    for _ in range(4):
        step()
    assert multiply()


def test_it_is_unregistered_in_decoding_too():
    with torch.device("cuda"):
        model = handwritten.Decoder("gpt-fast", 8, 64, 128, 4, 2, 100)
        token = torch.zeros(1, 1, dtype=torch.long)
    flag_gems.enable()
    counts = []
    for _ in range(12):
        with torch.no_grad():
            model(token)
        counts.append(flag_gems.stats()["mm"].native)
    assert 0 < counts[0] < counts[1] and counts[-1] == counts[-2]


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Linear(256, 256, bias=False) for _ in "ab")

    def forward(self, x):
        return torch.nn.functional.silu(self.a(x)) * self.b(x)


@pytest.mark.parametrize("rows", [16, 1024], ids=["too small to capture", "too small for so few calls"])
def test_small_layers_train_as_pytorchs_own_until_a_large_batch_comes(rows):
    def train(rows):
        model(torch.empty(rows, 256, device="cuda", dtype=torch.bfloat16)).sum().backward()
        step()

    with torch.device("cuda"):
        model, forward = torch.nn.Sequential(*(Gate() for _ in range(24))).bfloat16(), Gate.forward
    flag_gems.enable()
    for _ in range(6):
        train(rows)
    assert Gate.forward is forward and not flag_gems.stats()["gated"].triton
    assert [x._compiled_call_impl is not None for x in model] == [True] + [False] * 23
    train(2**17)
    assert flag_gems.stats()["gated"].triton >= 24


def test_a_module_that_is_built_for_each_call_is_not_looked_at():
    flag_gems.enable()
    torch.nn.ReLU()(torch.empty(4, device="cuda"))
    assert torch.nn.ReLU()._compiled_call_impl is None
    flag_gems.disable()
    assert "_compiled_call_impl" not in vars(torch.nn.ReLU)


@pytest.mark.parametrize("interrupted", [False, True])
def test_layers_and_attention_that_rested_through_decoding_come_back(interrupted):
    with torch.device("cuda"):
        model = handwritten.Decoder("gpt-fast", 8, 256, 512, 4, 2, 100).bfloat16()
        token, batch = torch.zeros(1, 1, dtype=torch.long), torch.zeros(2, 1024, dtype=torch.long)
    methods = {type(x): type(x).forward for x in model.modules()}
    flag_gems.enable()

    def decode():
        with torch.no_grad(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for _ in range(12):
                model(token)
        assert all(kind.forward is method for kind, method in methods.items())
        flag_gems.reset_stats()

    decode()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        loss = checkpoint(model, batch, use_reentrant=False).sum() if interrupted else model(batch).sum()
        assert flag_gems.stats()["rope"].triton == 8 and flag_gems.stats()["attention"].native >= 8
        if interrupted:
            decode()
        loss.backward()  # A recomputation that differed would raise.
