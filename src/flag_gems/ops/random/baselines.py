"""Valid operands for the benchmarks. No two generators agree on values, so results are judged as samples."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import declare_baseline, plain_baseline
from flag_gems.runtime.registry import Op


def _declare(op: Op, is_plausible: Callable[..., Any], **details: Any) -> None:
    """`is_plausible` takes the results, then the op's positional arguments."""

    def comparable(results: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
        return [torch.tensor(bool(is_plausible(*results, *args)))]

    always = {"is_random": lambda *args, **kwargs: True}
    declare_baseline(op, plain_baseline(op, comparable=comparable, **always, **details))


def _has_moments(x: Tensor, mean: Tensor | float, std: Tensor | float) -> bool:
    """Within six standard errors, and what a half type's rounding adds."""
    scores = (x.float() - mean) / std
    slack = 6 / x.numel() ** 0.5 + 0.02
    return bool(scores.mean().abs() < slack and (scores.square().mean() - 1).abs() < 3 * slack)


def _are_coins(x: Tensor, p: Tensor | float) -> bool:
    chance = torch.as_tensor(p).float()
    return _has_moments(x, chance, (chance * (1 - chance)).mean().sqrt())


def _is_dropout(out: Tensor, kept: Tensor, x: Tensor, p: float, train: bool) -> bool:
    return _are_coins(kept, 1 - p) and torch.allclose(out, x * kept / (1 - p), rtol=0.02, atol=1e-4)


def _are_drawable(drawn: Tensor, weights: Tensor, *options: Any) -> bool:
    return bool((weights.gather(-1, drawn) > 0).all())


def _is_shuffled(order: Tensor, count: int) -> bool:
    identity = torch.arange(count, device=order.device)
    return torch.equal(order.sort().values, identity) and not torch.equal(order, identity)


_declare(OPS["uniform_"], lambda x, _, low, high: _has_moments(x, (low + high) / 2, (high - low) / 12**0.5))
_declare(OPS["normal_"], lambda x, _, mean, std: _has_moments(x, mean, std))
_declare(OPS["normal"], _has_moments, make_valid=lambda mean, std: std.sigmoid_())
_declare(OPS["exponential_"], lambda x, _: _has_moments(x, 1, 1))
_declare(OPS["bernoulli_"], lambda x, _, p: _are_coins(x, p))
_declare(OPS["bernoulli"], _are_coins, make_valid=Tensor.sigmoid_)
_declare(OPS["native_dropout"], _is_dropout)
_declare(OPS["multinomial"], _are_drawable, make_valid=lambda weights, *options: weights.relu_())
_declare(OPS["randperm"], _is_shuffled)
