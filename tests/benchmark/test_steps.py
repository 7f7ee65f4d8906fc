import contextlib
import itertools
from dataclasses import replace

import pytest
import torch

pytest.importorskip("transformers")

import flag_gems
from benchmark import step_timing
from benchmark.jobs import JOBS
from benchmark.run_file import OURS, STOCK
from benchmark.sides import SIDES, convert_to_float8
from benchmark.step_timing import StepTimer, checked_row
from benchmark.timed_step import Steps, Timing
from flag_gems.fusion import choices
from flag_gems.runtime.engine import using_engine
from flag_gems.toolkit.measure.check import WrongResult
from tests.benchmark.spoiling import spoiling
from tests.harness import interpreter_only

pytestmark = interpreter_only

CPU, DTYPE = torch.device("cpu"), torch.float32


def timing_of(job, side="stock", model=None):
    return Steps(job, SIDES[side], model or job.model(CPU, DTYPE), DTYPE).time(0, 1)


@pytest.mark.parametrize(("name", "parameters"), [("full", 1_235_814_400), ("small", 596_049_920)])
def test_a_job_has_its_models_size(name, parameters):
    assert replace(JOBS[name], lora=False).model(torch.device("meta"), DTYPE).num_parameters() == parameters


def test_padded_batches_are_those_that_were_measured():
    batches = list(itertools.islice(JOBS["chat"].batches(CPU), 3, 7))
    assert [x["input_ids"].numel() for x in batches] == [3268, 5116, 5116, 3680]
    assert [JOBS["chat"].tokens_in(x) for x in batches] == [2089, 2157, 2534, 2086]


def test_a_packed_peer_is_told_where_documents_begin():
    pytest.importorskip("torch.nn.attention.varlen")
    from benchmark.packed_attention import with_bounds

    positions = torch.tensor([[0, 1, 2, 0], [0, 1, 0, 1]])
    inputs = with_bounds({"input_ids": positions, "position_ids": positions})
    assert (inputs["cu_seq_lens_q"].tolist(), inputs["max_length_q"]) == ([0, 3, 4, 6, 8], 3)


def test_a_job_leaves_its_model_as_it_was_for_the_next():
    job = JOBS["full"].tiny()
    model = job.model(CPU, DTYPE)
    for earlier in (replace(job, checkpointed=True), JOBS["decode"].tiny()):
        timing_of(earlier, model=model)
    after, fresh = timing_of(job, model=model).results, timing_of(job).results
    assert model.training and not model.is_gradient_checkpointing
    assert all((after[name] == fresh[name]).all() for name in fresh)


def test_a_wrong_gradient_fails_our_side_and_leaves_a_peer_out(monkeypatch):
    monkeypatch.setenv("USE_C_EXTENSION", "0")  # It runs a plan launch by launch, so none could be spoiled.
    job = JOBS["full"].tiny()
    stock = timing_of(job)
    with using_engine(spoiling("attention_grad_q")), flag_gems.use_gems():
        wrong = timing_of(job, "ours")
    with pytest.raises(WrongResult, match="q_proj"):
        checked_row(job, DTYPE, {STOCK: stock, OURS: wrong})
    row, _ = checked_row(job, DTYPE, {STOCK: stock, OURS: stock, "Liger": wrong})
    assert list(row.seconds) == [STOCK, OURS] and "q_proj" in row.absent["Liger"]


def test_an_fp8_job_is_in_fp8_on_our_side_and_on_torchaos_in_the_same_layers():
    float8 = pytest.importorskip("torchao.float8.float8_linear")
    job = JOBS["lora_fp8"].tiny()
    convert_to_float8(model := job.model(CPU, DTYPE), "tensorwise")
    converted = [name for name, x in model.named_modules() if type(x) is float8.Float8Linear]
    assert len(converted) == 7 and all(name.endswith("_proj.base_layer") for name in converted)
    assert SIDES["torchao"].serves(job) and not SIDES["torchao"].serves(JOBS["lora"])
    for name in ("lora_fp8", "lora"):
        SIDES["ours"].before_job(JOBS[name], model)
        assert (choices.FP8 in choices.selected) == (name == "lora_fp8")


def test_a_token_that_the_logits_do_not_favour_is_wrong(monkeypatch):
    job = JOBS["decode"].tiny()
    model = job.model(CPU, DTYPE)
    generate = model.generate
    monkeypatch.setattr(model, "generate", lambda *args, **kwargs: generate(*args, **kwargs).roll(1))
    with pytest.raises(WrongResult, match="token"):
        timing_of(job, model=model)


def test_one_side_at_a_time_runs_a_models_jobs_at_the_batch_that_stock_can_hold(monkeypatch):
    calls = []

    class Process:
        def __init__(self, name):
            self.name, self.side = name, SIDES[name]

        def time(self, job, *_):
            if job.batch > 4:
                raise torch.OutOfMemoryError
            calls.append((self.name, job.shape))
            return Timing([1.0], None, 1, {"logits": torch.ones(1).numpy()})

        def free_device(self):
            calls.append((self.name, "freed"))

        def wait_until_started(self):
            pass

    monkeypatch.setattr(step_timing, "SideProcess", Process)
    jobs = {name: JOBS[name] for name in ("full", "lora", "decode")}
    timer = StepTimer(jobs, ["stock", "ours", "compiled"], self_test=True, profiles=None)
    full, decode = (timer.time(name, DTYPE)[0] for name in ("full", "decode"))
    turn = ["4 x 2048 tokens", "4 x 48 new tokens", "freed"]
    assert calls == [*itertools.product(["stock", "ours"], turn), *itertools.product(["compiled"], turn[::2])]
    assert (len(full.seconds), len(decode.seconds), decode.case) == (3, 2, turn[1])


@pytest.mark.slow
def test_each_side_runs_in_a_process_of_its_own(tmp_path):
    with contextlib.closing(
        StepTimer({"full": JOBS["full"].tiny()}, ["stock", "ours"], True, tmp_path)
    ) as timer:
        row, _ = timer.time("full", DTYPE)
    assert list(row.seconds) == [STOCK, OURS] and not flag_gems.all_registered_ops()
    assert "rms_norm" in (tmp_path / "full-ours.txt").read_text(encoding="utf-8")
    assert "rms_norm" not in (tmp_path / "full-stock.txt").read_text(encoding="utf-8")
