"""Plants each kind of bug in a generated project, and sees it named."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from flag_gems.backends import named_target
from flag_gems.runtime.interpreter_executor import InterpreterExecutor
from flag_gems.toolkit.verify.outcomes import Machine, outcome
from flag_gems.toolkit.verify.trials import subjects, trials
from tests.launch.stand_in import run_python

SAMPLES = Path(__file__).parents[2] / "samples"
FORMULA = "x * x + y"
STORE = "element_ty), inside)"


def failing(bench, kind="pointwise", *options, dtypes=("float32",), **edits):
    bench.new("mine", kind, *options, **edits)
    words = [word for dtype in dtypes for word in ("--dtype", dtype)]
    return bench.json("verify", "mine", "--target", "interpreter", *words, code=1)["ops"][0]


BUGS = {
    "a tail that is computed wrongly": (
        "pointwise",
        {"kernels": ("y_ptr + offsets, inside", "y_ptr + offsets, offsets < numel - numel % BLOCK")},
        ["only the last tile"],
    ),
    "a grid rounded down": (
        "pointwise",
        {"planner": ("ceil_div(out.numel, tile.block)", "out.numel // tile.block")},
        ["only the last tile", "output is left unwritten"],
    ),
    "edge tiles of a product": (
        "gemm",
        {"kernels": ("(term[:, None] < k) & (col < n)", "(term[:, None] < k) & (col < n - n % N)")},
        ["only the last tile"],
    ),
    "a stride that is ignored": (
        "reduction",
        {"planner": ("matrix.strides[1]", "1")},
        ["only strided input"],
    ),
    "holes in the output": (
        "pointwise",
        {"kernels": (STORE, "element_ty), inside & (offsets % 16 != 5))")},
        ["output is left unwritten"],
    ),
    "an overflow on the way": (
        "pointwise",
        {"kernels": (FORMULA, "tl.where(tl.abs(x) < 1e30, x * 1e37 / 1e37, x) * x + y")},
        ["only large values"],
    ),
    "a NaN that is dropped": (
        "pointwise",
        {"kernels": (FORMULA, "tl.maximum(x * x, 0.0) + y")},
        ["only NaN and infinities"],
    ),
    "a division by zero": (
        "pointwise",
        {"kernels": (FORMULA, "tl.where(tl.abs(x) < 1, x / x, 1.0) * x * x + y")},
        ["only boundary values"],
    ),
    "a constant that is a little off": ("pointwise", {"kernels": (FORMULA, "x * x * 1.0001 + y")}, []),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named_and_nothing_else(bench, bug):
    kind, edits, patterns = BUGS[bug]
    assert [text.partition(":")[0] for text in failing(bench, kind, **edits)["patterns"]] == patterns


def test_a_sum_kept_in_half_precision_is_named(bench):
    edits = ("partial += values.to(tl.float32)", "partial += (values + 8 - 8).to(tl.float32)")
    report = failing(bench, "reduction", dtypes=("bfloat16", "float32"), kernels=edits)
    assert [text.partition(":")[0] for text in report["patterns"]] == ["only half precision"]


def test_the_worst_element_comes_with_both_values_and_its_tile(bench):
    bench.new(
        "mine",
        kernels=(FORMULA, "tl.where(offsets == 1030, 77.0, x * 0 + 2)"),
        reference=(FORMULA, "x * 0 + 2"),
    )
    out = bench.run("verify", "mine", "--dtype", "float32", code=1)
    assert "float32 [69, 71]\n  result 0: 1 of 4899 wrong; max error 7.50e+01, mean 1.53e-02\n" in out
    assert "worst: 77 for 2 at [14, 36], in the tile of program 1 of 0..4, from [14, 30] to [28, 59]" in out


@pytest.mark.parametrize(
    ("edits", "fault"),
    [
        ({"kernels": (STORE, "element_ty))")}, "program 0 writes outside its tensors (in mine_kernel"),
        ({"kernels": ("x_ptr + offsets, inside", "x_ptr + offsets")}, "reads outside its tensors"),
        ({"kernels": (STORE, f"{STORE}; tl.store(y_ptr + offsets, 0.0, inside)")}, "overwrites input 1"),
        ({"planner": ("out.numel,\n", "out.size,\n")}, "no attribute 'size' (in plan, planner.py)"),
        ({"reference": (FORMULA, f"({FORMULA}).double()")}, "has dtype torch.float32, not torch.float64"),
    ],
)
def test_other_faults_are_named(bench, edits, fault):
    assert fault in failing(bench, **edits)["failures"][0]["faults"][0]


def test_an_override_must_match_atens_strides(bench):
    edits = (
        "import FLOATS",
        "import contiguous, FLOATS",
        "operands(ctx, x)",
        "operands(ctx, contiguous(ctx, x))",
    )
    (failure,) = failing(bench, "pointwise", "--aten", "silu", planner=edits)["failures"]
    assert failure["faults"] == ["result 0 has strides [71, 1], not [1, 69]"]


def test_where_no_bounds_are_checked_as_on_a_device_the_fence_catches_a_write_past_the_end(bench):
    bench.new("mine", kernels=(STORE, "element_ty))"))
    (subject,) = subjects("mine")
    unguarded = Machine(InterpreterExecutor(named_target("interpreter")), torch.device("cpu"), traced=False)
    assert outcome(subject, next(trials(subject, "float32")), unguarded).faults == [
        "a kernel writes past the end of buffer 0"
    ]


def test_on_a_device_poison_shows_unwritten_output_and_the_interpreter_finds_the_tile(bench):
    bench.new("mine", kernels=(STORE, "element_ty), inside & (offsets != 3))"))
    (subject,) = subjects("mine")
    unguarded = Machine(InterpreterExecutor(named_target("interpreter")), torch.device("cpu"), traced=False)
    (found,) = outcome(subject, next(trials(subject, "float32")), unguarded).comparisons
    assert (found.unwritten, found.worst.index, found.worst.tile) == (1, [0, 3], "which no program wrote")


@pytest.mark.slow
def test_a_driver_that_runs_nothing_leaves_everything_unwritten(on_stand_in):
    words = ["verify", str(SAMPLES / "pack-v1"), "--golden", str(SAMPLES / "golden-v1.safetensors")]
    out = run_python(on_stand_in, "-c", f"from flag_gems.cli.main import main; assert main({words}) == 1")
    assert "on NVIDIA H100" in out and out.count("15 of 15 wrong (15 never written)") == 2


def test_a_reference_that_always_raises_is_a_failure(bench):
    report = failing(bench, reference=(FORMULA, "1 / 0"))
    assert list(report["skipped"]) == ["the reference raised ZeroDivisionError: division by zero"]


@pytest.mark.parametrize("op", ["add", "softmax", "foreach_add_"])
def test_a_built_in_op_is_verified_by_its_name(bench, op):
    assert bench.json("verify", op, "--dtype", "bfloat16")["ops"][0]["dtypes"]["bfloat16"]["calls"] >= 10


def test_an_unknown_name_gets_the_nearest(bench):
    bench.run("verify", "sofmax", code=2)
    assert "did you mean 'softmax'?" in bench.err


def test_golden_data_stands_in_for_the_reference(bench):
    package = bench.new("mine", "pointwise", "--aten", "silu")
    saved = bench.json("verify", "mine", "--dtype", "float16", "--save-golden", "golden")
    bench.edit(package / "reference.py", "return torch", "return 1 / 0, torch")
    assert bench.json("verify", "mine", "--golden", "golden") == saved
    bench.edit(package / "kernels.py", "(1 + tl.exp", "(1.1 + tl.exp")
    assert bench.json("verify", "mine", "--golden", "golden", code=1)["ops"][0]["failures"]


def test_golden_version_1_is_read(bench):
    report = bench.json("verify", SAMPLES / "pack-v1", "--golden", SAMPLES / "golden-v1.safetensors")["ops"][
        0
    ]
    assert {name: row["elements"] for name, row in report["dtypes"].items()} == {
        "float32": 15,
        "bfloat16": 15,
    }


def test_a_golden_file_that_cannot_be_used_says_why(bench):
    sample = shutil.copy(SAMPLES / "golden-v1.safetensors", "golden")
    with safetensors.safe_open(sample, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load_file(sample)
    torch.save(tensors, "pickle")
    other = json.dumps({"tripled": json.loads(metadata["ops"])["doubled"]})
    changes = {"newer": {"format": "2"}, "foreign": {"kind": "weights"}, "other": {"ops": other}}
    for name, change in changes.items():
        safetensors.torch.save_file(tensors, name, metadata | change)
    safetensors.torch.save_file(tensors | {"0": torch.ones(2)}, "short", metadata)
    for name, cause in {
        "absent": "cannot be read",
        "pickle": "cannot be read as a safetensors file",
        "newer": "format: is 2",
        "foreign": "not written by",
        "other": "no data for doubled",
        "short": "does not fit its tensors",
    }.items():
        bench.run("verify", SAMPLES / "pack-v1", "--golden", name, code=2)
        assert cause in bench.err
