"""Estimates how large an input must be for a fused graph to be no slower than the layer's own code.

A fused op costs the host several of PyTorch's calls. A graph that replaces fewer than that pays only where
the device's work hides the difference.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from flag_gems.fusion.effects import storage_of
from flag_gems.fusion.sites import Site
from flag_gems.fusion.terms import name_of, value_of
from flag_gems.runtime import policy
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.tracing import example

_FUSED_ANYWAY = frozenset(["", "experts"])
"""transformers' experts and masked attention reach our kernels from the layer's own code too."""
_MATMULS = ("linear", "matmul", "bmm", "addmm", "baddbmm")


@dataclass
class Costs:
    """Of a forward pass."""

    matmuls: int = 0
    other_calls: int = 0
    flops: int = 0
    moved_bytes: int = 0
    has_scores: bool = False
    """Whether it writes attention out, so that its work grows with the square of the length."""


def of(graph: fx.Graph) -> Costs:
    """Of PyTorch's calls in it."""
    costs = Costs()
    for node in graph.nodes:
        if not (node.op.startswith("call") and isinstance(result := value_of(node), Tensor)):
            continue
        inputs = [x for x in map(value_of, node.all_input_nodes) if isinstance(x, Tensor)]
        if name_of(node) in _MATMULS and inputs:
            costs.matmuls += 1
            left = inputs[name_of(node) in ("addmm", "baddbmm") and len(inputs) > 1]
            costs.flops += 2 * example(result).numel * math.prod(example(left).shape[-1:])
        else:
            costs.other_calls += 1
        if storage_of(result) not in map(storage_of, inputs):
            moved = (x for x in (result, *inputs) if not isinstance(x, torch.nn.Parameter))
            costs.moved_bytes += sum(example(x).numel * x.dtype.itemsize for x in moved)
        costs.has_scores |= name_of(node) == "softmax" and result.ndim > 3
    return costs


def least_elements(x: Tensor | None, stock: Costs, left: Costs, sites: Sequence[Site]) -> int:
    """`x` is the input that was traced, and `left` is what the rewriting left to PyTorch."""
    trains = torch.is_grad_enabled()
    calls = (site for site in sites if not (site.reason or site.shares_a_call))
    fused = sum(not _FUSED_ANYWAY.issuperset(dict(site.credits)) for site in calls)
    added = policy.CALLS_PER_LAYER[trains] + policy.CALLS_PER_SITE[trains] * fused
    if x is None or left.other_calls + added <= stock.other_calls:
        return 0
    host = (stock.matmuls + left.other_calls + added) * policy.HOST_SECONDS_PER_CALL
    target = current_engine().executor.target(x.device)
    device = policy.device_seconds(stock.flops, 0, target) + policy.device_seconds(
        0, stock.moved_bytes, target
    )
    return int(x.numel() * (host / device) ** (0.5 if stock.has_scores else 1)) if device else 0
