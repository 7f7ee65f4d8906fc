"""Products with a CSR matrix, which PyTorch dispatches on a key of their own. Dense calls never come here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.backends import active_backend
from flag_gems.dispatch.aten import Override, key_set, no_kernel
from flag_gems.functional.tracing import hidden_from_dynamo
from flag_gems.runtime import calls
from flag_gems.runtime.registry import Op

OP = "csr_mm"
OVERLOADS = ("mv", "mm", "addmm")


def sparse_key() -> str:
    return f"SparseCsr{active_backend().dispatch_key}"


def has_sparse_key() -> bool:
    return torch._C._parse_dispatch_key(sparse_key()) is not None


class SparseOverride(Override):
    def _planned(self, op: Op, overload: str, native: Callable[..., Any], key: str) -> Callable[..., Any]:
        routable = native is not no_kernel
        keys = key_set(key)
        dense_rank = 1 if overload == "mv" else 2

        @hidden_from_dynamo
        def kernel(*args: Any, **factors: Any) -> Any:
            if self.active:
                *bias, matrix, dense = args
                if reason := _obstacle(matrix, dense, dense_rank, bias):
                    calls.fall_back(op, reason)
                else:
                    parts = matrix.values(), matrix.crow_indices(), matrix.col_indices(), matrix.shape[-1]
                    routed = routable and calls.settings.routed
                    if prepared := calls.prepare(op, (*parts, dense, *bias), factors, routed):
                        return prepared[0](prepared[1])
            return native(keys, *args, **factors)

        return kernel


def _obstacle(matrix: Tensor, dense: Tensor, dense_rank: int, bias: list[Tensor]) -> str | None:
    if matrix.layout != torch.sparse_csr or any(x.layout != torch.strided for x in (dense, *bias)):
        return "not a CSR matrix times a dense one"
    return None if dense.ndim == dense_rank else "shapes do not multiply"
