"""Layers composed at random from the patterns' parts do what stock PyTorch does.

A layer is a list of steps over a pool of values. Any value may be used twice, returned or kept.
"""

import contextlib
import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import flag_gems
from flag_gems.fusion import account, choices
from tests.fusion.test_patterns import GATES, LAYER_NORMS, RMS_NORMS, ROTATIONS, spelled_gelu
from tests.harness import DEVICE, Tensors

pytestmark = pytest.mark.filterwarnings("error:flag_gems turns off the fusion")

WIDTH, SHAPE = 16, (2, 4, 16)
SEEDS = range(int(os.environ.get("FLAGGEMS_TEST_LAYERS", 24)))
OPS = sorted(choices.OPS - {"cross_entropy", "fused_experts"})

# Each part takes its module, two values and a variant, and gives the values that it made, its result last.


def norm(part, a, b, style):
    return [style(a, part.gain)]


def residual_norm(part, a, b, style):
    total = a + b
    return [total, style(total, part.gain)]


def mlp(part, a, b, gate):
    hidden = RMS_NORMS["Llama"](a, part.gain)
    opened, up = part.q(hidden), part.k(hidden)
    product = gate(opened, up)
    return [hidden, opened, up, product, part.v(product)]


def gelu(part, a, b, _):
    return [spelled_gelu(a)]


def rope(part, a, b, rotate):
    q, k = (rotate(x.unsqueeze(2), part.cos, part.sin).squeeze(2) for x in (part.q(a), part.k(b)))
    return [k, q]


def attention(part, a, b, p):
    q, k, v = (linear(a).unsqueeze(1) for linear in (part.q, part.k, part.v))
    weights = (q @ k.transpose(-1, -2) / 4).softmax(-1)
    return [weights, (F.dropout(weights, p) @ v).squeeze(1)]


def adapters(part, a, b, draws):
    first = F.dropout(a, 0.25)
    second = first if draws == "shared" else F.dropout(a, 0.25)
    first, second = {"none": (a, a), "crossed": (second, first)}.get(draws, (first, second))
    q = part.q(a) + 2 * part.lora_B[0](part.lora_A[0](first))
    noise = torch.rand_like(a) if draws == "between" else a
    k = part.k(a) + 2 * part.lora_B[1](part.lora_A[1](second))
    return [first, q, q * k + noise]


def late_draw(part, a, b, _):
    base, noise = part.q(a), torch.rand_like(a)
    return [noise, base + part.lora_B[0](part.lora_A[0](F.dropout(a, 0.25)))]


def twins(part, a, b, change):
    with torch.set_grad_enabled(change != "frozen" and torch.is_grad_enabled()):
        first = RMS_NORMS["OLMo"](a, part.gain).tanh() * 2
    second = RMS_NORMS["OLMo"](a, part.gain).tanh() * 2
    if change == "overwritten":
        second += 1
    return [first, second, part.q(first) + part.k(second)]


NORMS = [RMS_NORMS["Llama"], RMS_NORMS["Gemma"], LAYER_NORMS["Cohere"]]
PARTS = {
    norm: NORMS,
    residual_norm: NORMS,
    mlp: [GATES[name] for name in ("SwiGLU", "widened", "clamped")],
    gelu: [None],
    rope: [ROTATIONS["halves"], ROTATIONS["Flux"]],
    attention: [0.0, 0.0, 0.25],
    adapters: ["none", "own", "shared", "crossed", "between"],
    late_draw: [None],
    twins: ["same", "frozen", "overwritten"],
}


class Part(nn.Module):
    def __init__(self, function, variant):
        super().__init__()
        self.function, self.variant = function, variant
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in "qkv")
        self.lora_A = nn.ModuleList(nn.Linear(WIDTH, 2, bias=False) for _ in "qk")
        self.lora_B = nn.ModuleList(nn.Linear(2, WIDTH, bias=False) for _ in "qk")
        self.register_buffer("cos", torch.rand(1, SHAPE[1], 1, WIDTH))
        self.register_buffer("sin", torch.rand(1, SHAPE[1], 1, WIDTH))

    def forward(self, a, b):
        return self.function(self, a, b, self.variant)


class Layer(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.steps, self.keeps = [], rng.random() < 0.2
        for place in range(3):
            function = rng.choice(list(PARTS))
            self.add_module(str(place), Part(function, rng.choice(PARTS[function])))
            shown = tuple(rng.random() < 0.25 for _ in range(5))
            self.steps.append((rng.randrange(place + 1), shown, rng.random() < 0.15))

    def forward(self, x):
        pool, shown = [x], []
        for part, (other, shows, is_frozen) in zip(self.children(), self.steps):  # noqa: B905
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
                made = part(pool[-1], pool[other])
            pool.append(made[-1] + pool[other] if is_frozen else made[-1])
            shown += [value for value, is_shown in zip(made, shows) if is_shown]  # noqa: B905
        result = pool[-1] * torch.rsqrt(pool[-1].pow(2).mean(-1, keepdim=True) + 1) + x
        if self.keeps:
            self.kept, shown = shown, []
        return result, shown


def observed(seed, scope):
    """All that a script can see of two steps."""
    rng, seen = random.Random(seed), {}
    torch.manual_seed(seed)
    layer = Layer(rng).to(DEVICE)
    for linear in (x for x in layer.modules() if isinstance(x, nn.Linear)):
        linear.requires_grad_(rng.random() < 0.8)
    if rng.random() < 0.2:
        rng.choice(list(layer.children())).q.register_forward_hook(lambda module, args, out: out * 2)
    mode = rng.choice(["plain", "plain", "checkpoint", "batched", "no_grad"])
    is_checkpointed = mode == "checkpoint" and not layer.keeps
    call = functools.partial(checkpoint, layer, use_reentrant=False) if is_checkpointed else layer
    with scope, torch.set_grad_enabled(mode != "no_grad"):
        for step in range(2):
            x = Tensors(seed=step)(*SHAPE, grad=True)
            result, shown = call(x)
            values = [result, *(layer.kept if layer.keeps else shown)]
            seen[step, "values"], seen[step, "needs"] = values, [x.requires_grad for x in values]
            if mode != "no_grad":
                sources = [x for x in (x, *values, *layer.parameters()) if x.requires_grad]
                upstream = Tensors(seed=9)(*(2,) * (mode == "batched"), *SHAPE)
                seen[step, "gradients"] = torch.autograd.grad(
                    result, sources, upstream, allow_unused=True, is_grads_batched=mode == "batched"
                )
            seen[step, "next draw"] = torch.rand(2, device=DEVICE)
    return seen, layer


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_layer_gives_stocks_results_gradients_and_draws(seed):
    wanted, _ = observed(seed, contextlib.nullcontext())
    got, layer = observed(seed, flag_gems.use_gems(include=OPS))
    for key, values in wanted.items():
        for place, (ours, stock) in enumerate(zip(got[key], values, strict=True)):
            if isinstance(stock, torch.Tensor):
                room = 2e-4 * max(float(stock.detach().abs().max()), 0.05)
                torch.testing.assert_close(ours, stock, rtol=0, atol=room, msg=f"{key} {place}: {{}}".format)
            else:
                assert ours is stock, (key, place)
    assert account.summary().sites, account.outcome_of(layer)
