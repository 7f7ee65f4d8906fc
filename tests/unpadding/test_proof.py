"""A layer is packed only if its graph shows that tokens meet nowhere but in attention under its mask."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from flag_gems.fusion.captures import Captures
from flag_gems.runtime.torch_adapter import mark_dynamic
from tests.harness import DEVICE


class Layer(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute = compute

    def forward(self, x, mask):
        return self.compute(x, mask)


def why_padded(compute):
    x, mask = torch.ones(3, 5, 8, device=DEVICE), torch.ones(3, 1, 5, 5, dtype=torch.bool, device=DEVICE)
    for tensor, dim in [(x, 0), (x, 1), (mask, 0), (mask, 2), (mask, 3)]:
        mark_dynamic(tensor, dim)
    (captures := Captures()).admit_model()
    call = {"forward": Layer.forward, "module": Layer(compute), "args": (x, mask), "kwargs": {}}
    return captures.graph_for(call, frozenset()).tokens.why_padded


def attend(x, mask, **options):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, mask, **options)[:, 0]


def with_a_new_start(x, mask):
    x = x * 2
    x[:, 0] = 1
    return x


def test_attention_dropout_and_a_router_on_rows_keep_tokens_apart():
    def compute(x, mask):
        rows = F.dropout(attend(x, mask).contiguous(), 0.1).view(-1, 8)
        return (rows * rows.softmax(-1).topk(2).values.sum(-1, keepdim=True)).view(x.shape)

    assert why_padded(compute) is None


MIXING = {
    "mean": lambda x, mask: x - x.mean(0),
    "softmax": lambda x, mask: x.softmax(1),
    "truediv": lambda x, mask: x / x.shape[1],
    "reshape": lambda x, mask: x.transpose(0, 1).reshape(x.shape),
    "getitem": lambda x, mask: x[:, :64] * 2,
    "setitem": with_a_new_start,
    "attention under another mask": lambda x, mask: attend(x, None, is_causal=True),
    "attention with dropout": lambda x, mask: attend(x, mask, dropout_p=0.1),
    "dropout whose draws": lambda x, mask: F.dropout(x.transpose(1, 2), 0.1).transpose(1, 2),
}


@pytest.mark.parametrize("place", MIXING)
def test_the_reason_names_where_they_may_meet(place):
    assert why_padded(MIXING[place]).startswith(f"may mix its tokens in {place}")
