"""Gathers and scatters against stock PyTorch. Values are small integers, so every result is exact."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

from flag_gems.runtime.calls import FallbackError
from tests.harness import DEVICE, Tensors, assert_accurate, check, interpreter_only, running_as

OPS = [
    *("gather", "index_select", "index", "index_put_impl_", "index_add", "index_copy", "masked_scatter_"),
    *("scatter", "scatter_add", "scatter_reduce"),
    *("embedding_dense_backward", "embedding_bag", "embedding_bag_forward_only"),
]
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
DTYPES += [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]
aten = torch.ops.aten


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def integers(shape, high, low=0, dtype=torch.int64, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


@contextlib.contextmanager
def deterministic(enabled=True):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def layout(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def matches(function, form=None, **options):
    """Returns the names of the kernels that ran."""
    wanted = function()
    with running_as(form, ops=OPS, **options) as witness:
        got = function()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    if isinstance(got, torch.Tensor):
        assert layout(got) == layout(wanted)
    return witness.kernels


class Draws(random.Random):
    def shape(self, rank):
        return [self.choice((1, 2, 3, 5)) for _ in range(rank)]

    def tensor(self, shape, dtype, high=3, low=0):
        """In any order of dimensions, with gaps, and at times broadcast."""
        order = self.sample(range(len(shape)), len(shape))
        sizes = [1 if self.random() < 0.15 else shape[dim] for dim in order]
        base = integers([*sizes, self.choice((1, 1, 2))], high, low, dtype, self.getrandbits(30))[..., -1]
        return base.permute([order.index(dim) for dim in range(len(shape))]).expand(shape)

    def index(self, shape, size, low=0):
        return self.tensor(shape, self.choice((torch.int32, torch.int64)), size, low)

    def setting(self):
        return {"form": self.choice((None, "sm_90")), "wide": self.random() < 0.3}


@pytest.mark.parametrize("seed", range(20))
def test_ops_along_a_dimension_take_any_shape_strides_and_dtype(seed):
    draw, dtype = Draws(seed), DTYPES[seed % len(DTYPES)]
    shape = draw.shape(draw.randint(1, 4))
    dim, count = draw.randrange(len(shape)), draw.randint(1, 6)
    picked = [*shape[:dim], count, *shape[dim + 1 :]]
    x, source = draw.tensor(shape, dtype), draw.tensor(picked, dtype)
    vector = draw.index([count], shape[dim])
    index = draw.index([draw.randint(1, size) for size in picked], shape[dim]).long()
    reductions = ["sum", "prod", "amax", "amin", *(["mean"] if dtype != torch.bool else [])]
    reduce, include_self = draw.choice(reductions), draw.random() < 0.5

    def calls():
        yield x.gather(dim, index)
        yield x.index_select(dim, vector)
        yield x.scatter(dim, index, 1)
        yield x.scatter(dim, index, 2, reduce="add")
        yield x.scatter_add(dim, index, source)
        yield x.index_add(dim, vector, source, alpha=2)
        if dtype != torch.bool or DEVICE == "cpu":
            yield x.scatter_reduce(dim, index, source, reduce, include_self=include_self)

    with deterministic(seed >= len(DTYPES)):
        assert matches(lambda: list(calls()), **draw.setting())


@pytest.mark.parametrize("seed", range(20))
def test_subscripts_take_any_shape_strides_and_dtype(seed):
    draw, dtype = Draws(seed), DTYPES[seed % len(DTYPES)]
    x = draw.tensor(draw.shape(draw.randint(1, 5)), dtype)
    dims = draw.sample(range(x.ndim), draw.randint(1, x.ndim))
    picked = draw.shape(2)
    subscripts = [
        draw.index(picked[draw.randint(0, 2) :], size, -size) if dim in dims else None
        for dim, size in enumerate(x.shape[: max(dims) + 1])
    ]
    values = draw.tensor(aten.index(x, subscripts).shape[draw.randint(0, 1) :], dtype)
    setting = draw.setting()
    assert "map_gather" in matches(lambda: aten.index(x, subscripts), **setting)
    assert "fold_runs" in matches(lambda: aten.index_put(x, subscripts, values, True), **setting) or (
        not dtype.is_floating_point
    )
    assert "map_scatter" in matches(lambda: aten.index_put(x, subscripts, x.new_ones(())), **setting)


@pytest.mark.parametrize("form", ["sm_90", "ascend910b"] if DEVICE == "cpu" else ["sm_90"])
def test_rows_wider_than_a_tile_move_in_pieces_of_the_grid(form):
    x, index = integers((5, 2100), 9, dtype=torch.bfloat16), tensor([4, 0, 2])
    limits = {"max_programs": 4}
    assert matches(lambda: x[index], form, limits=limits).count("map_gather") > 1
    assert "map_scatter" in matches(lambda: x.index_copy(0, index, x[:3]), form)
    assert (
        matches(lambda: x.index_put((index // 3,), x[:3], True), form, limits=limits).count("fold_runs") > 1
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin", "prod"])
def test_runs_that_span_chunks_are_folded_whole(reduce):
    lengths = tensor([64, 1, 130, 0, 61, 3])
    index = torch.arange(6, device=DEVICE).repeat_interleave(lengths)
    index = index[integers(index.shape, 1000).argsort()][:, None].expand(-1, 3)
    source = integers(index.shape, 2) * 2 - 1 if reduce == "prod" else integers(index.shape, 1000, -1000)
    x, source = integers((6, 3), 4, 1, torch.float64), source.double()
    with deterministic():
        assert "fold_chunks" in matches(lambda: x.scatter_reduce(0, index, source, reduce))


def test_determinism_replaces_atomics_and_racing_stores_and_the_last_value_wins():
    x, source = torch.zeros(3, 4, device=DEVICE), integers((70, 4), 99, dtype=torch.float32)
    index = torch.arange(70, device=DEVICE) % 2
    spread = index[:, None].expand(-1, 4).contiguous()
    assert "map_scatter_add" in matches(lambda: x.index_add(0, index, source))
    with deterministic(), running_as(ops=OPS) as witness:
        stored = x.index_copy(0, index, source), x.index_put((index,), source), x.scatter(0, spread, source)
        added = x.index_add(0, index, source)
    assert witness.kernels.count("fold_runs") == 4
    assert not {"map_scatter", "map_scatter_add"} & set(witness.kernels)
    for result in stored:
        assert torch.equal(result, torch.cat([source[68:], x[2:]]))
    assert torch.equal(added[:2], source.view(35, 2, 4).sum(0))


def test_half_types_accumulate_in_fp32():
    """In bf16, 256 + 1 is 256."""
    ones, index = torch.ones(300, 2, dtype=torch.bfloat16, device=DEVICE), tensor([1] * 300)
    x = torch.zeros_like(ones[:2])
    with running_as(ops=OPS) as witness:
        results = [x.index_put((index,), ones, True), x.index_add(0, index, ones)]
        results.append(aten.embedding_dense_backward(ones, index, 2, -1, False))
    assert {"fold_chunks", "map_scatter_add"} <= set(witness.kernels)
    assert [result.tolist() for result in results] == [[[0, 0], [300, 300]]] * 3


@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_extremes_keep_nan_and_infinities(reduce):
    nan, inf = float("nan"), float("inf")
    x, source = tensor([nan, 0, 0, 0, 0]), tensor([1, nan, 2, 3, -nan, inf, -inf])
    index = tensor([0, 1, 1, 2, 2, 3, 3])
    assert "fold_runs" in matches(lambda: x.scatter_reduce(0, index, source, reduce))


def test_an_integer_mean_rounds_down():
    x, index = tensor([0, 0]), tensor([0, 0, 1, 1])
    assert matches(lambda: x.scatter_reduce(0, index, tensor([-3, -4, 3, 4]), "mean", include_self=False))


_INDEXED = {
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_select": lambda x, i: x.index_select(1, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "scatter": lambda x, i: x.scatter_(0, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add_(0, i[:, None], x + 1),
    "scatter_reduce": lambda x, i: x.scatter_reduce_(0, i[:, None], x + 1, "prod"),
    "index_add": lambda x, i: x.index_add_(0, i, x[:2] + 1),
    "index_copy": lambda x, i: x.index_copy_(0, i, x[:2] + 1),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
}
_SUBSCRIPTED = {
    "index": lambda x, i: x[i],
    "second index": lambda x, i: x[i * 0, i],
    "three indices": lambda x, i: x[..., None][i, i * 0, i * 0],
    "index_put": lambda x, i: x.index_put_((i,), x[0] + 1),
    "accumulate": lambda x, i: x.index_put_((i,), x[0] + 1, True),
}


@interpreter_only
@pytest.mark.parametrize("name", [*_INDEXED, *_SUBSCRIPTED])
def test_a_bad_index_raises_what_pytorch_raises_and_is_masked(name, monkeypatch):
    function, x = (_INDEXED | _SUBSCRIPTED)[name], torch.zeros(3, 3)
    bad = [tensor([0, index]) for index in (3, -1 if name in _INDEXED else -4, 2**32 + 1)]
    for index in bad:
        with pytest.raises((IndexError, RuntimeError)) as theirs:
            function(x, index)
        with running_as(ops=OPS), pytest.raises(theirs.type, match="index out of range"):
            function(x, index)
    # A GPU's other threads run on after an assertion fails. Here, a stray access would raise.
    builder = "flag_gems.runtime.triton_adapter.interpreter_repairs.RepairedBuilder"
    monkeypatch.setattr(f"{builder}.create_assert", lambda *args: None)
    with running_as(ops=OPS) as witness:
        for index in bad:
            function(x.zero_(), index)
            assert not x[1:].any()
    assert witness.kernels


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x.gather(0, i),
        lambda x, i: x.gather(0, i.expand(2, 2).repeat(1, 2)),
        lambda x, i: x.scatter(0, i[None], x[:, :1]),
        lambda x, i: x.scatter_(0, i[None], x),
        lambda x, i: x.to(torch.int8).scatter(0, i[None], 300),
        lambda x, i: x.index_add(0, i, x),
        lambda x, i: x.index_copy(0, i.int(), x[:2] + 1),
        lambda x, i: x[i, i.repeat(2)],
        lambda x, i: x[i > 0],
        lambda x, i: x[:0][i],
        lambda x, i: x.index_put((i,), x),
        lambda x, i: x.index_put_((i,), x[:2]),
    ],
)
def test_invalid_calls_are_left_to_pytorch(call):
    x, index = torch.zeros(3, 3, device=DEVICE), tensor([0, 1])
    with pytest.raises((RuntimeError, IndexError)):
        call(x, index)
    with running_as(ops=OPS), pytest.raises(FallbackError):
        call(x, index)


def test_in_place_scatters_touch_only_what_is_selected_and_out_is_filled():
    base, index = integers((4, 6), 9, dtype=torch.float32), tensor([2, 0])
    source = base[:2, :3] + 10

    def in_place():
        x = base.clone()
        x[:, ::2].index_copy_(0, index, source)
        return x

    assert matches(in_place) == ["map_scatter"]
    assert matches(lambda: torch.index_add(base[:, :3], 0, index, source, out=base.new_empty(0)))
    assert matches(lambda: torch.index_select(base, 0, index, out=base.new_empty(6, 2).t()))


def test_masks_select_and_assign():
    x, index = integers((3, 4, 5), 99, dtype=torch.float32), tensor([1])
    mask = x[..., 0] > 40
    values = x[mask] + 100
    assert "map_gather" in matches(lambda: x[mask])
    assert "map_gather" in matches(lambda: x[index, mask[0]])
    assert "map_gather" in matches(lambda: aten.index.Tensor_out(x, [mask], out=x.new_empty(0)))
    assert "map_scatter" in matches(lambda: x.index_put((mask,), values))
    matches(lambda: x[mask & ~mask])


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("values_shape", [(), (5,), (3, 1, 1)])
def test_assigning_the_same_values_under_a_mask_needs_no_data(values_shape, accumulate):
    x, values = integers((3, 4, 2, 5), 9, dtype=torch.half), integers(values_shape, 20, 10, torch.half)
    mask = integers((4, 2), 2, dtype=torch.bool)
    kernels = matches(lambda: aten.index_put(x, [None, mask], values, accumulate))
    assert kernels == ["map_add_where" if accumulate else "map_replace_where"]


@pytest.mark.parametrize("mask_shape", [(3, 4, 5), (3, 4, 1), (4, 1), (5,), ()])
def test_masked_scatter_takes_the_source_in_order(mask_shape):
    x, source = integers((5, 4, 3), 9).permute(2, 1, 0), integers((7, 9), 99, 10).t()
    mask = ~integers(mask_shape, 2, dtype=torch.bool)
    assert "map_take_in_turn" in matches(lambda: x.clone().masked_scatter_(mask, source), "sm_90")


@interpreter_only
def test_masked_scatter_raises_when_the_source_runs_out():
    with running_as(ops=OPS), pytest.raises(RuntimeError, match="fewer elements"):
        torch.zeros(2, 3).masked_scatter_(tensor([[True], [True]]), torch.ones(5))


@pytest.mark.parametrize(("padding", "by_frequency"), [(None, False), (2, False), (0, True)])
def test_embedding_and_its_gradient(padding, by_frequency):
    index = integers((3, 25), 4).t()
    witness = check(
        lambda table, index: F.embedding(index, table, padding, scale_grad_by_freq=by_frequency),
        Tensors(torch.bfloat16)(6, 40, grad=True),
        index,
        ops=OPS,
    )
    assert {"map_gather", "fold_chunks", "fold_runs"} <= set(witness.kernels)


@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_embedding_bag_suits_pytorchs_backward(mode, last, padding):
    random_tensor = Tensors()
    table, index = random_tensor(5, 20, grad=True), tensor([1, 2, 3, 1, 4, 0, 2, 2, 1])
    offsets = tensor([0, 2, 2, 8, 9][: 4 + last])
    weights = random_tensor(9, grad=True) if mode == "weighted" else None
    mode = mode.replace("weighted", "sum")

    def bags(table, index, offsets, weights):
        options = {"per_sample_weights": weights, "include_last_offset": last, "padding_idx": padding}
        return F.embedding_bag(index, table, offsets, mode=mode, **options)

    assert "pool_bags" in check(bags, table, index, offsets, weights, form="sm_90", ops=OPS).kernels

    number = ["sum", "mean", "max"].index(mode)
    arguments = table, index.int(), offsets, False, number, False, weights, last, padding or -1
    for op in (aten._embedding_bag, aten._embedding_bag_forward_only):
        with torch.no_grad():
            wanted = op(*arguments)
            with running_as(ops=OPS):
                got = op(*arguments)
        assert_accurate(got[0], wanted[0].cpu().double())
        assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in wanted]
        assert torch.equal(got[1], wanted[1]) and torch.equal(got[2][:4], wanted[2][:4])


@interpreter_only
@pytest.mark.parametrize("offsets", [[1, 2], [0, 4], [0, 2, 1], [0, -1]])
def test_bad_offsets_raise(offsets):
    with running_as(ops=OPS), pytest.raises(RuntimeError, match="offsets must rise"):
        F.embedding_bag(tensor([0, 1, 0]), torch.ones(2, 2), tensor(offsets))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_offsets_past_two_to_the_31(index_dtype):
    """Only the pages that are touched take memory."""
    rows = 2**27 + 2
    table = torch.empty(rows, 16, dtype=torch.uint8, device=DEVICE)
    index, ones = tensor([rows - 1, 1], index_dtype), table.new_ones(2, 16)
    table[-1], table[1] = 7, 3
    with running_as(ops=OPS) as witness:
        read = table[index], table.index_select(0, index), table.gather(0, index[:, None].expand(2, 16))
        table.index_put_((index,), read[0] * 2)
        table.index_add_(0, index, ones)
        last = table.view(-1)[tensor([-1, 16 * rows - 2])]
    assert {"map_gather", "map_scatter", "fold_runs"} <= set(witness.kernels)
    assert [x.tolist() for x in read] == [[[7] * 16, [3] * 16]] * 3
    assert (table[-1].tolist(), table[1].tolist(), last.tolist()) == ([15] * 16, [7] * 16, [15, 15])


@pytest.mark.parametrize("mode", range(3), ids=["sum", "mean", "max"])
def test_embedding_bag_reads_strided_indices_and_offsets(mode):
    """PyTorch's CPU kernel does not, so it is given contiguous ones."""
    table, index, offsets = Tensors()(5, 20), tensor([1, 0, 3, 0, 4, 0, 2, 0])[::2], tensor([0, 0, 3, 0])[::2]
    wanted = aten._embedding_bag(table.double(), index.contiguous(), offsets.contiguous(), False, mode)
    with running_as(ops=OPS) as ran:
        got = aten._embedding_bag(table, index, offsets, False, mode)
    assert "pool_bags" in ran.kernels
    assert_accurate(got[0], wanted[0].cpu())
