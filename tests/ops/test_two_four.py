import io
import math
import random

import pytest
import torch
import torch.nn.functional as F

from flag_gems.ops.sparse import ops
from flag_gems.ops.sparse.ops import linear_2_4, pack_2_4, prune_2_4, unpack_2_4
from tests.harness import DEVICE, DTYPES, Tensors, assert_accurate, every_dtype, exact, running_as

OPS = ("pack_2_4", "unpack_2_4", "linear_2_4")


def packed_by_pytorch(weight):
    values, positions = ops.pack_2_4_reference(weight)
    return {"values_v1": values, "positions_v1": positions}, ops.unpack_2_4_reference(values, positions)


def test_version_1_of_the_layout_is_as_documented_and_survives_saving():
    weight = torch.tensor([[0, 5, 0, -7, 1, 2, 0, 0], [0, 0, 3, 4, 0, 0, 0, 6]], device=DEVICE).half()
    with running_as(ops=OPS) as ran:
        torch.save(pack_2_4(weight), file := io.BytesIO())
        packed = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert torch.equal(unpack_2_4(packed), weight)
    assert ran.kernels == ["map_pack_eight", "unpack"]
    assert {name: x.tolist() for name, x in packed.items()} == {
        "values_v1": [[5, -7, 1, 2], [3, 4, 0, 6]],
        "positions_v1": [[0b01_00_11_01], [0b11_00_11_10]],
    }


@every_dtype
def test_pruning_keeps_the_largest_pair_in_every_order_and_tie(dtype):
    levels = torch.tensor([0, 1, -1, -2, 3, math.inf, math.nan], dtype=dtype)
    weight = torch.cartesian_prod(*[levels] * 4)[1:].reshape(-1, 24).to(DEVICE)
    wanted = weight.clone().view(-1, 4).tolist()
    for group in wanted:
        for place in sorted(range(4), key=lambda i: -math.inf if math.isnan(group[i]) else -abs(group[i]))[
            2:
        ]:
            group[place] = 0
    wanted = torch.tensor(wanted).to(weight).view_as(weight)
    with running_as(ops=OPS) as ran:
        got = prune_2_4(weight.T.contiguous().T)
    assert ran.kernels == ["map_pack_eight", "unpack"]
    for pruned in (got, packed_by_pytorch(weight)[1]):
        torch.testing.assert_close(pruned, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(6))
def test_a_few_rows_unpack_on_chip(seed):
    pick, new = random.Random(seed), Tensors(DTYPES[seed % 3], seed)
    n, k, batch = pick.randint(1, 80), 8 * pick.randint(1, 24), pick.choice([(), (1,), (16,), (3, 7)])
    (packed, weight), x, bias = packed_by_pytorch(new(n, k)), new(*batch, k), new(n) if seed % 2 else None
    with running_as(pick.choice([None, "sm_90"]), ops=OPS, splits=1, wide=seed == 0) as ran:
        got = linear_2_4(x, packed, bias)
    assert ran.kernels == ["gemm"]
    assert_accurate(got, F.linear(*exact(x, weight, bias)))


@pytest.mark.parametrize(("rows", "kernels"), [(2, ["gemm", "add_splits"]), (65, ["unpack", "gemm"])])
def test_a_long_depth_is_split_and_many_rows_unpack_first(rows, kernels):
    new, k = Tensors(torch.bfloat16), 1168 if rows == 2 else 64
    (packed, weight), x, bias = packed_by_pytorch(new(40, k)), new(rows, k), new(40)
    with running_as("sm_90", ops=OPS) as ran:
        got = linear_2_4(x, packed, bias)
    assert ran.kernels == kernels
    assert_accurate(got, F.linear(*exact(x, weight, bias)))


def test_bad_arguments_and_gradients_are_refused_by_name():
    x = Tensors()(4, 16, grad=True)
    packed = pack_2_4(x)
    for error, message, call in [
        (ValueError, "a multiple of 8", lambda: pack_2_4(x[:, :12])),
        (TypeError, "weight is torch.int32", lambda: pack_2_4(x.int())),
        (TypeError, "the dict that pack_2_4 returns", lambda: linear_2_4(x, x)),
        (ValueError, "values_v2.* reads values_v1", lambda: unpack_2_4({"values_v2": x, "positions_v2": x})),
        (TypeError, "must stay uint8", lambda: unpack_2_4({name: t.half() for name, t in packed.items()})),
        (ValueError, "inputs / 2", lambda: unpack_2_4({**packed, "values_v1": x})),
        (ValueError, "takes 16 inputs", lambda: linear_2_4(x[:, :8], packed)),
        (ValueError, "has 4 outputs", lambda: linear_2_4(x, packed, x[0])),
        (TypeError, "x is torch.float16", lambda: linear_2_4(x.half(), packed)),
        (NotImplementedError, "linear_2_4 has no gradient", lambda: linear_2_4(x, packed).sum().backward()),
        (NotImplementedError, "pack_2_4 has no gradient", lambda: prune_2_4(x).sum().backward()),
    ]:
        with pytest.raises(error, match=message):
            call()
