"""Compares one family's loss and gradients with stock PyTorch's, and says what was fused."""

import warnings
from dataclasses import dataclass, field

import torch
import transformers

import flag_gems
from flag_gems.fusion import account, choices
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import stats
from tests.families.tiny import VOCABULARY, tiny_model
from tests.harness import DEVICE

IDS = torch.randint(3, VOCABULARY - 1, (2, 12), generator=torch.Generator().manual_seed(1))


@dataclass(frozen=True)
class Result:
    family: str
    verdict: str
    """ "matches", "differs", "crashes", or "not built" where stock fails on our tiny configuration."""
    detail: str = ""
    sites: dict = field(default_factory=dict)
    uncaptured: dict = field(default_factory=dict)


def fusing():
    """Plain `enable()`, less the ops that no fusion uses, which take the interpreter long."""
    return flag_gems.use_gems(
        exclude=sorted(OPS.keys() - choices.OPS), policy="auto" if DEVICE == "cpu" else "triton"
    )


def step(model, **inputs):
    model.zero_grad()
    torch.manual_seed(2)
    ids = IDS.to(DEVICE)
    loss = model(**{"input_ids": ids, "labels": ids, **inputs}).loss
    loss.backward()
    return {"loss": loss.detach()} | {
        name: x.grad for name, x in model.named_parameters() if x.grad is not None
    }


@torch.no_grad()
def difference(got, wanted):
    if got.keys() != wanted.keys():
        return f"gradients of {sorted(got.keys() ^ wanted.keys())}"
    # A key's bias has no gradient but rounding, so the smallest tensors are measured against a typical one.
    floor = torch.stack([x.norm() for x in wanted.values()]).median() / 100
    errors = {name: float((got[name] - x).norm() / max(x.norm(), floor, 1e-30)) for name, x in wanted.items()}
    return next((f"{name} by {error:.1e}" for name, error in errors.items() if not error < 1e-3), None)


def _said(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def compare(family, **changes):
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = tiny_model(family, **changes).to(DEVICE)
            wanted = step(model)
            assert difference(step(model), wanted) is None, "stock does not repeat itself"
        except Exception as error:
            return Result(family, "not built", _said(error))
        flag_gems.reset_stats()
        try:
            with fusing():
                # A layer with side effects is fused only from its second call.
                fault = difference(step(model), wanted) or difference(step(model), wanted)
        except Exception as error:
            return Result(family, "crashes", _said(error))
    summary = account.summary()
    fault = fault or next((f"{feature}: {cause}" for feature, cause in stats.turned_off.items()), None)
    return Result(family, "differs" if fault else "matches", fault or "", summary.sites, summary.uncaptured)
