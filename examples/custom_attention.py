"""A variation of attention in a few lines of Triton, with gradients: python examples/custom_attention.py"""

import torch
import triton

import flag_gems


@triton.jit
def cooled(score, batch, head, q_idx, kv_idx):
    """Before the softmax: each head has a temperature of its own."""
    return score / (1 + head)


@triton.jit
def cooled_grad(score, batch, head, q_idx, kv_idx):
    """The derivative of `cooled` by `score`."""
    return 1 / (1 + head)


@triton.jit
def near_or_strided(batch, head, q_idx, kv_idx):
    """A query sees its 8 nearest keys, and every fourth one before those."""
    return (q_idx - kv_idx < 8) | (kv_idx % 4 == 0)


@triton.jit
def quiet_self(batch, head, q_idx, kv_idx):
    """After the softmax: halves the weight of the query's own token."""
    return 1 - 0.5 * (q_idx == kv_idx)


def in_pytorch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The same, with the whole score matrix in memory."""
    head = torch.arange(q.shape[1], device=q.device)[:, None, None]
    j = torch.arange(k.shape[2], device=q.device)
    i = j[:, None]
    seen = (j <= i) & (i - j <= 32) & ((i - j < 8) | (j % 4 == 0))
    scores = q @ k.mT / q.shape[-1] ** 0.5 / (1 + head)
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) * (1 - 0.5 * (i == j)) @ v


if __name__ == "__main__":
    torch.manual_seed(0)
    inputs = [torch.randn(1, 4, 96, 32, device=flag_gems.device, requires_grad=True) for _ in range(3)]
    hooks = {"score_mod": cooled, "score_mod_grad": cooled_grad, "mask_mod": near_or_strided}
    ours = flag_gems.attention(*inputs, causal=True, window=(32, 0), prob_mod=quiet_self, **hooks)
    theirs = in_pytorch(*inputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    grads = [torch.autograd.grad(out.square().sum(), inputs) for out in (ours, theirs)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    print("The result and its gradients match PyTorch's.")
