"""Decoders as people write them by hand, in three well-known styles."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 4)

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)).type_as(
            x
        ) * self.weight


def by_halves(x, angles):
    cos, sin = angles.cos()[None, :, None], angles.sin()[None, :, None]
    half = x.shape[3] // 2
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3).type_as(x)


def by_stacked_pairs(x, table):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    table = table.view(1, pairs.size(1), 1, pairs.size(3), 2)
    first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


def by_complex_numbers(x, turns):
    z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(z * turns.view(1, z.shape[1], 1, -1)).flatten(3).type_as(x)


class Block(nn.Module):
    def __init__(self, style, width, inner, heads, groups):
        super().__init__()
        self.style, self.heads, self.groups, self.head = style, heads, groups, width // heads
        self.first, self.second = (
            nn.RMSNorm(width, 1e-5) if style == "torchtitan" else Norm(width) for _ in "ab"
        )
        self.qkv = nn.Linear(width, (heads + 2 * groups) * self.head, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.w1, self.w3 = (nn.Linear(width, inner, bias=False) for _ in "ab")
        self.w2 = nn.Linear(inner, width, bias=False)

    def attend(self, x, angles):
        batch, length, width = x.shape
        sizes = [self.heads * self.head, *[self.groups * self.head] * 2]
        q, k, v = (each.view(batch, length, -1, self.head) for each in self.qkv(x).split(sizes, dim=-1))
        rotate = ROTATIONS[self.style]
        q, k = rotate(q, angles), rotate(k, angles)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        if self.style == "nanoGPT":
            k, v = (each.repeat_interleave(self.heads // self.groups, dim=1) for each in (k, v))
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            seen = torch.ones(length, length, device=x.device).tril()
            y = F.softmax(scores.masked_fill(seen == 0, float("-inf")), dim=-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(y.transpose(1, 2).contiguous().view(batch, length, width))

    def forward(self, x, angles):
        x = x + self.attend(self.first(x), angles)
        h = self.second(x)
        return x + self.w2(F.silu(self.w1(h)) * self.w3(h))


ROTATIONS = {"nanoGPT": by_halves, "gpt-fast": by_stacked_pairs, "torchtitan": by_complex_numbers}


class Decoder(nn.Module):
    def __init__(self, style, layers=2, width=32, inner=48, heads=2, groups=1, vocabulary=96):
        super().__init__()
        self.style, self.pairs = style, width // heads // 2
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(style, width, inner, heads, groups) for _ in range(layers))
        self.norm = Norm(width)

    def forward(self, ids):
        x = self.embedding(ids)
        rates = 1e4 ** -(torch.arange(self.pairs, device=x.device) / self.pairs)
        angles = torch.outer(torch.arange(ids.shape[1], device=x.device).float(), rates)
        if self.style == "gpt-fast":
            angles = torch.stack([angles.cos(), angles.sin()], -1).to(x.dtype)
        elif self.style == "torchtitan":
            angles = torch.complex(angles.cos(), angles.sin())
        for block in self.blocks:
            x = block(x, angles)
        return self.norm(x)
