"""FlashAttention's packed kernel, which ships in PyTorch, as an attention function of transformers."""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from benchmark.jobs import Inputs

NAME = "packed"
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def with_bounds(inputs: Inputs) -> Inputs:
    """Adds where the documents begin, as a padding-free collator does."""
    starts = inputs["position_ids"].flatten().cpu() == 0
    bounds = torch.cat([starts.nonzero()[:, 0], torch.tensor([len(starts)])]).int()
    return inputs | {
        "cu_seq_lens_q": bounds.to(inputs["input_ids"].device),
        "max_length_q": int(bounds.diff().max()),
    }


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **_: Any,
) -> tuple[Tensor, None]:
    rows = (x.transpose(1, 2).flatten(0, 1).to(v.dtype).contiguous() for x in (q, k, v))
    bounds = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
    out = varlen_attn(*rows, *bounds, scale=scaling, window_size=(-1, 0), **_GROUPED)
    return out.unflatten(0, (len(q), -1)), None


transformers.AttentionInterface.register(NAME, _attend)
