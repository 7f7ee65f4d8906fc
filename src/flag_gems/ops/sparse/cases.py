"""Graphs about the size of ogbn-arxiv and of LiveJournal."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def csr_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    def graph(label: str, nodes: int, edges: int, index: torch.dtype, *features: int) -> Case:
        nodes, edges = (300, 1500) if tiny else (nodes, edges)
        matrix = dense((edges,), dtype), dense((nodes + 1,), index), dense((edges,), index), nodes
        return Case(label, (*matrix, dense((nodes, *features), dtype)))

    yield graph("128 features", 169_343, 1_166_243, torch.int64, 128)
    yield graph("vector", 4_847_571, 68_993_773, torch.int32)
