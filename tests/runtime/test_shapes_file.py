import multiprocessing
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.backends import ConfigError, named_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import shape_recorder
from flag_gems.runtime.shapes_file import HEADER, Workload, as_line, read_shapes
from flag_gems.runtime.specs import TensorSpec
from flag_gems.toolkit.tune.tasks import plan_of
from tests.harness import Tensors, running_as

SAMPLE = Path(__file__).parents[1] / "samples/shapes-v1.yaml"


@pytest.fixture
def recording(tmp_path, monkeypatch):
    path = tmp_path / "new folder/shapes.yaml"
    monkeypatch.setenv("FLAGGEMS_RECORD_SHAPES", str(path))
    return path


def test_version_1_is_read():
    product, norm = read_shapes(SAMPLE)
    assert (product.op.name, product.tf32, product.case.label) == ("mm", True, "call 1 24x32 32x16")
    assert product.case.args[1] == TensorSpec((32, 16), (1, 32), torch.float32, address=4)
    x, weight = (TensorSpec.dense(shape, torch.bfloat16) for shape in ((4, 64), (64,)))
    assert (norm.case.label, norm.case.args) == ("final norm", (x, None, weight, 1, 1e-5, False))


def test_every_declared_case_survives_the_file(tmp_path):
    written = [Workload(op, case) for op in OPS.values() for case in list(op.cases(torch.float16))[::3]]
    (tmp_path / "all.yaml").write_text(HEADER + "".join(map(as_line, written)))
    found = [(w.op, repr(w.case.args), w.case.kwargs) for w in read_shapes(tmp_path / "all.yaml")]
    assert found == [(w.op, repr(w.case.args), w.case.kwargs) for w in written]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 2", "format: is 2"),
        ("op: mm", "op: mn", "call 1.op: 'mn' is not known"),
        ("dims: 1", "dim: 1", "call 2.args.dim: unknown key; did you mean 'dims'"),
        ("    dims: 1\n", "", "call 2.args: missing a required argument: 'dims'"),
        ("dims: 1", "dims: one", "call 2.args.dims: expected a whole number, found 'one'"),
        ("eps: 1e-5", "eps: 0,00001", "call 2.args.eps: expected a number, found '0,00001'"),
        ("round_first: false", "round_first: flase", "round_first: expected true or false, found 'flase'"),
        ("x: {shape: [4, 64], dtype: bfloat16}", "x: [4, 64]", "call 2.args.x: expected a tensor"),
        ("x: {shape: [4, 64], dtype: bfloat16}", "x:", "call 2.args.x: expected a tensor"),
        (
            "[4, 64]",
            "[4,096, 64]",
            "call 2.args.x.shape: expected whole numbers in digits alone, found '096'",
        ),
        ("[4, 64]", "4x64", "found '4x64'"),
        ("[1, 32]", "[32]", "b.strides: expected 2"),
        ("[64], dtype: bfloat16", "[64], dtype: bf16", "weight.dtype: 'bf16' is not one of torch's dtypes"),
    ],
)
def test_a_mistake_is_named_with_its_place(old, new, message, tmp_path):
    (tmp_path / "shapes.yaml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=re.escape(message)):
        read_shapes(tmp_path / "shapes.yaml")


def test_a_run_records_one_call_of_each_shape_class_backward_included(recording):
    new = Tensors()
    with running_as() as ran:
        for rows in (5, 6, 7):
            torch.addmm(new(16), new(rows, 32), new(17, 32)[1:].T, alpha=0.25)
        F.rms_norm(new(3, 32, grad=True), [32], new(32), 1e-3).sum().backward()
    product, norm, backward = read_shapes(recording)
    assert [w.op.name for w in (product, norm, backward)] == ["addmm", "rms_norm", "rms_norm_backward"]
    assert (product.case.args[1].shape, product.case.args[2].strides) == ((5, 32), (1, 32))
    # The C++ layer passes arguments that are at their defaults too.
    assert ({"beta": 1, **product.case.kwargs}, norm.case.args[4]) == ({"beta": 1, "alpha": 0.25}, 1e-3)
    assert plan_of(product, ran.target(None)).launches[0].arguments["m"] == ran.launches[0].arguments["m"]


def test_a_cache_hit_records_nothing(monkeypatch):
    misses, x = [], Tensors()(4, 16)
    monkeypatch.setattr(shape_recorder, "record", lambda *call: misses.append(call))
    with running_as() as ran:
        x @ x.T, x @ x.T
    assert (len(misses), len(ran.launches)) == (1, 2)


@pytest.mark.parametrize("content", [b"my notes\n", SAMPLE.read_bytes()], ids=["other", "edited"])
def test_a_file_that_is_not_a_recording_is_left_alone_with_one_warning(content, recording, caplog):
    recording.parent.mkdir()
    recording.write_bytes(content)
    x = Tensors()(40, 16)
    with running_as():
        x @ x.T, x.T @ x
    assert flag_gems.stats()["mm"].triton == 2
    assert recording.read_bytes() == content
    assert sum("records no shapes" in message for message in caplog.messages) == 1


def _record_as_rank(rank):
    for case in list(OPS["mm"].cases(torch.bfloat16))[rank : rank + 4]:
        plan = plan_of(Workload(OPS["mm"], case), named_target("sm_90"))
        shape_recorder.record(OPS["mm"], case.args, {}, plan, tf32=False)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_ranks_share_one_file(recording):
    ranks = [multiprocessing.get_context("fork").Process(target=_record_as_rank, args=(n,)) for n in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    wanted = [repr(case.args) for case in list(OPS["mm"].cases(torch.bfloat16))[:11]]
    assert sorted(repr(w.case.args) for w in read_shapes(recording)) == sorted(wanted)
