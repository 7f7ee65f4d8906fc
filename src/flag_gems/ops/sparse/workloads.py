"""Sparse matmuls at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Graphs about the size of ogbn-arxiv and of LiveJournal, and a projection of Llama-3-8B's MLP.

dense = TensorSpec.dense


def csr_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    def graph(label: str, nodes: int, edges: int, index: torch.dtype, *features: int) -> Case:
        nodes, edges = (300, 1500) if tiny else (nodes, edges)
        matrix = dense((edges,), dtype), dense((nodes + 1,), index), dense((edges,), index), nodes
        return Case(label, (*matrix, dense((nodes, *features), dtype)))

    yield graph("128 features", 169_343, 1_166_243, torch.int64, 128)
    yield graph("vector", 4_847_571, 68_993_773, torch.int32)


def _weight(tiny: bool) -> tuple[int, int]:
    return (48, 128) if tiny else (4096, 14336)


def pack_2_4(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("projection", (dense(_weight(tiny), dtype),))


def unpack_2_4(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    n, k = _weight(tiny)
    yield Case("projection", (dense((n, k // 2), dtype), dense((n, k // 8), torch.uint8)))


def linear_2_4(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    (packed,) = unpack_2_4(dtype, tiny)
    for rows in (1, 16):
        yield Case(f"batch {rows}", (dense((rows, _weight(tiny)[1]), dtype), *packed.args, None))
