"""CSR matmuls are timed beside PyTorch's own, and a 2:4 matmul beside the dense one."""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.sparse import csr_ops, ops
from flag_gems.ops.sparse.workloads import csr_mm, linear_2_4
from flag_gems.runtime.baseline import Baseline, Call, Implementation, declare_baseline, never, plain_baseline
from flag_gems.runtime.torch_adapter import tree_map_only


def _skewed_graph(
    values: Tensor, starts: Tensor, columns: Tensor, depth: int, *_: object, **__: object
) -> None:
    """Lengths fall as the root of a row's rank, in random order. Each row's columns are spread evenly."""
    if values.is_meta:
        return
    rows, entries = len(starts) - 1, len(values)
    ends = (torch.arange(rows + 1, dtype=torch.float64).div(rows).sqrt() * entries).long()
    # Where a row would overflow, those after it take the rest.
    lengths = ends.minimum(torch.arange(rows + 1) * depth).diff()[torch.randperm(rows)].to(values.device)
    starts.copy_(F.pad(lengths.cumsum(0), (1, 0)))
    row = torch.repeat_interleave(lengths)
    gap = depth // lengths[row]
    rank = torch.arange(entries, device=values.device) - starts[row]
    columns.copy_(rank * gap + torch.randint_like(gap, depth) % gap)


def _sparse_matmul(matrix: Tensor, dense: Tensor, bias: Tensor | None, beta: float, alpha: float) -> Tensor:
    if bias is None:
        return matrix @ dense
    return (torch.addmv if dense.ndim == 1 else torch.addmm)(bias, matrix, dense, beta=beta, alpha=alpha)


def _bind_matrix(
    matmul: Implementation,
    values: Tensor,
    starts: Tensor,
    columns: Tensor,
    depth: int,
    dense: Tensor,
    bias: Tensor | None = None,
    beta: float = 1,
    alpha: float = 1,
) -> Call:
    if values.is_meta or (values.is_cpu and values.itemsize == 2):  # PyTorch has no such sparse kernel.
        return functools.partial(
            csr_ops.csr_mm_reference, values, starts, columns, depth, dense, bias, beta, alpha
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        matrix = torch.sparse_csr_tensor(
            starts, columns, values, (len(starts) - 1, depth), check_invariants=True
        )
    return functools.partial(matmul, matrix, dense, bias, beta, alpha)


def _exact_matmul(*args: Any, **kwargs: Any) -> Tensor:
    """In a half type, cuSPARSE's sum of a long row is several roundings off."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))
    return _bind_matrix(_sparse_matmul, *args, **kwargs)()


def _random_positions(values: Tensor, positions: Tensor) -> None:
    positions.copy_(ops.pack_2_4_reference(values.new_empty(len(values), 2 * values.shape[1]).normal_())[1])


def _bind_dense(
    linear: Implementation, x: Tensor, values: Tensor, positions: Tensor, bias: Tensor | None
) -> Call:
    return functools.partial(linear, x, ops.unpack_2_4_reference(values, positions), bias)


declare_baseline(
    OPS["csr_mm"],
    Baseline(
        _sparse_matmul,
        functools.partial(csr_mm, tiny=True),
        make_valid=_skewed_graph,
        bind=_bind_matrix,
        exact=_exact_matmul,
    ),
)
declare_baseline(OPS["pack_2_4"], plain_baseline(OPS["pack_2_4"], times_stock=never))
declare_baseline(
    OPS["unpack_2_4"], plain_baseline(OPS["unpack_2_4"], make_valid=_random_positions, times_stock=never)
)
declare_baseline(
    OPS["linear_2_4"],
    Baseline(
        F.linear,
        functools.partial(linear_2_4, tiny=True),
        make_valid=lambda x, values, positions, bias: _random_positions(values, positions),
        bind=_bind_dense,
    ),
)
