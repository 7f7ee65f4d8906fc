import math
import random

import pytest
import torch

import flag_gems
from flag_gems.backends import active_backend, named_target
from flag_gems.dispatch import aten
from flag_gems.ops.catalog import OPS as ALL_OPS
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.policy import reason_for_native
from tests.harness import DEVICE, DTYPES, Tensors, assert_accurate, exact, interpreter_only, running_as

pytestmark = [
    pytest.mark.filterwarnings("ignore:Sparse"),
    pytest.mark.skipif(
        not aten.has_keys(ALL_OPS["csr_mm"], active_backend().dispatch_key), reason="no CSR dispatch key"
    ),
]
OPS = ("csr_mm",)
KERNELS = ["mark_chunks", "sum_chunks", "sum_rows"]
SKEWED = [0, 3, 300, 0, 0, 81, 64, 1, 127, 129, 2, 0]


def csr(lengths, depth, dtype=torch.float32, index=torch.int64):
    new = Tensors(dtype, seed=1)
    columns = [torch.randperm(depth, generator=new.generator)[:length].sort().values for length in lengths]
    starts = torch.tensor([0, *lengths]).cumsum(0)
    indices = (x.to(DEVICE, index) for x in (starts, torch.cat(columns)))
    return torch.sparse_csr_tensor(*indices, new(sum(lengths)), (len(lengths), depth), check_invariants=True)


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_overload_agrees_with_pytorchs_sparse_kernel(dtype, index):
    new, a = Tensors(dtype), csr(SKEWED, 300, dtype, index)
    vector, matrix, bias = new(300), new(5, 300).T, new(5)

    def products():
        return torch.mv(a, vector), torch.mm(a, matrix), torch.addmm(bias, a, matrix, beta=0.3, alpha=-1.7)

    wanted = products()
    with running_as(ops=OPS) as ran:
        got = products()
    assert [name for name in ran.kernels if name != "map_same"] == KERNELS * 3
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.dtype, ours.layout, ours.stride()) == (theirs.dtype, theirs.layout, theirs.stride())
        assert_accurate(ours, *exact(theirs), roundings=8 if dtype == torch.float64 else 1)


@pytest.mark.parametrize("seed", range(9))
def test_any_rows_on_any_tile(seed):
    pick, new = random.Random(seed), Tensors(DTYPES[seed % 3], seed)
    depth, width = pick.randint(1, 90), pick.choice([1, 3, 20, 130])
    lengths = [min(depth, pick.choice([0, 1, 7, 8, 16, 17, 90])) for _ in range(pick.randint(1, 12))]
    a, b = csr(lengths, depth, new.dtype, pick.choice([torch.int32, torch.int64])), new(depth, width)
    bias = new(*pick.choice([(), (width,), (len(lengths), 1), (len(lengths), width)]))
    with running_as("sm_90", ops=OPS, chunk=8, lanes=4, rows=8, wide=seed % 2 == 1) as ran:
        got = torch.addmm(bias, a, b)
    assert ran.kernels[-1] == "sum_rows"
    assert_accurate(got, torch.addmm(*exact(bias, a.to_dense(), b)))


@pytest.mark.parametrize("seed", range(6))
def test_a_vector_by_segments_of_any_rows(seed):
    pick, new = random.Random(seed), Tensors(DTYPES[seed % 3], seed)
    lengths = [0, *(pick.choice([0, 0, 1, 3, 8, 16, 17]) for _ in range(6)), 75, *[0] * (seed % 2)]
    a = csr(lengths, 80, new.dtype, pick.choice([torch.int32, torch.int64]))
    b, bias = new(80, 2)[:, :1], new(len(lengths), 1)
    with running_as("sm_90", ops=OPS, segmented=True, chunk=8, wide=seed >= 3) as ran:
        got = torch.addmm(bias, a, b, beta=2, alpha=-0.5)
    assert ran.kernels == ["find_first_rows", "sum_segments", "add_segments"]
    assert_accurate(got, torch.addmm(*exact(bias, a.to_dense(), b), beta=2, alpha=-0.5))


def test_a_segment_takes_nothing_from_its_neighbours():
    a, x = csr([2, 3, 0, 2, 1], 40), Tensors()(40)
    a.values()[1], a.values()[5] = math.inf, 1e30
    with running_as("sm_90", ops=OPS, segmented=True, chunk=8) as ran:
        got = torch.mv(a, x)
    assert "sum_segments" in ran.kernels
    torch.testing.assert_close(got, torch.mv(a, x))


def test_nan_reaches_only_the_rows_that_read_it():
    a, x = csr(SKEWED, 300), Tensors()(300, 2)
    x[0], x[7, 1] = math.inf, math.nan
    bias, wanted = torch.full((2,), math.nan, device=DEVICE), a @ x
    with running_as("sm_90", ops=OPS) as ran:
        got = torch.addmm(bias, a, x, beta=0)
    assert ran.kernels == KERNELS and wanted.isfinite().any()
    torch.testing.assert_close(got, wanted, equal_nan=True)


def test_matrices_with_no_entries_or_no_columns():
    x = Tensors()(4, 3)
    with running_as(ops=OPS):
        assert torch.mm(csr([0, 0], 4), x).tolist() == [[0] * 3] * 2
        assert torch.equal(torch.addmm(x, csr([0] * 4, 0), x[:0]), x)
        assert torch.mm(csr([1, 2], 4), x[:, :0]).shape == (2, 0)
    assert flag_gems.stats()["csr_mm"].triton == 3


@interpreter_only
@pytest.mark.parametrize(
    ("part", "place", "value"),
    [
        ("col", 0, 2**32),
        ("col", 100, -5),
        ("col", 203, 200),
        ("crow", 2, 2**40),
        ("crow", 2, 1),
        ("crow", 0, -1),
    ],
)
@pytest.mark.parametrize("segmented", [False, True])
def test_an_index_out_of_range_is_an_error(part, place, value, segmented):
    a, x = csr([2, 200, 2], 200), Tensors()(200)
    getattr(a, f"{part}_indices")()[place] = value
    with (
        running_as("sm_90" if segmented else None, ops=OPS, segmented=segmented),
        pytest.raises(IndexError, match="column index" if part == "col" else "must rise"),
    ):
        torch.mv(a, x)


@pytest.mark.parametrize("name", ALL_OPS["csr_mm"].overloads)
def test_pytorchs_gradients_still_work(name):
    def gradients():
        new, a = Tensors(), csr([3, 0, 5, 1], 6).requires_grad_()
        inputs = [new(4, 3, grad=True)] * (name == "addmm") + [
            a,
            new(*(6, 3)[: 1 + (name != "mv")], grad=True),
        ]
        return [
            x.to_dense() for x in torch.autograd.grad(getattr(torch, name)(*inputs).square().sum(), inputs)
        ]

    wanted = gradients()
    with running_as(ops=OPS, strict=False) as ran:
        got = gradients()
    assert "sum_rows" in ran.kernels
    torch.testing.assert_close(got, wanted)


def test_everything_else_is_left_to_pytorch():
    a, x = csr([1, 4, 0, 2], 4), Tensors()(4, 4)
    pairs = [
        (x, a),
        (a, a),
        (a.to_sparse_bsr(2), x),
        (a.to(torch.cfloat), x.cfloat()),
    ]
    wanted = [torch.mm(*pair).to_dense() for pair in pairs]
    with running_as(ops=OPS, strict=False) as ran:
        torch.testing.assert_close([torch.mm(*pair).to_dense() for pair in pairs], wanted)
        for function, other in ((torch.mm, x[0]), (torch.mv, x), (torch.mm, x[:3]), (torch.mm, x.double())):
            with pytest.raises((RuntimeError, IndexError)):
                function(a, other)
    assert not ran.kernels and "not a CSR matrix times a dense one" in flag_gems.stats()["csr_mm"].reasons


def test_the_overloads_follow_selections_and_disable_restores_them():
    def tables():
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in ALL_OPS["csr_mm"].overloads]

    def taken():
        flag_gems.reset_stats()
        torch.mm(a, x)
        return flag_gems.stats()["csr_mm"].triton == 1

    a, x, before = csr([1, 2], 4), Tensors()(4, 2), tables()
    flag_gems.only_enable(include=["csr_mm"])
    assert flag_gems.all_registered_keys() == ["addmm", "mm", "mv"] and taken()
    flag_gems.only_enable(include=["mm"])
    assert flag_gems.all_registered_keys().count("mm") == 1 and taken()
    flag_gems.only_enable(include=["bmm"])
    assert not taken()
    library = torch.library.Library("aten", "IMPL")
    flag_gems.only_enable(library, include=["csr_mm"])
    assert taken()
    flag_gems.disable()
    assert not taken()
    library._destroy()
    assert tables() == before


def test_auto_leaves_it_to_the_vendors_library():
    op, target = ALL_OPS["csr_mm"], named_target("sm_90")
    args, conditions = list(op.cases(torch.float32))[-1].args, Conditions(target)
    plan = make_plan(op, args, {}, conditions)
    assert plan.choice and "expected to be faster" in reason_for_native(op, args, {}, plan, conditions, False)
