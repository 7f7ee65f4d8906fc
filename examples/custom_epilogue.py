"""A language model's output layer with Gemma's soft cap and a temperature for each request, in one kernel."""

import torch
import triton
import triton.language as tl

import flag_gems


@triton.jit
def capped_and_tempered(acc, rows, cols, temperatures, banned, cap):
    """`acc` is a tile of fp32 sums. `rows` and `cols` are its indices, and are always inside the matrix."""
    logits = cap * (2 * tl.sigmoid(2 * acc / cap) - 1)  # cap * tanh(acc / cap)
    logits /= tl.load(temperatures + rows)
    return tl.where(tl.load(banned + cols), float("-inf"), logits)


def main() -> None:
    torch.manual_seed(0)
    requests, width, vocabulary, cap = 24, 256, 1000, 30.0
    with torch.device(flag_gems.device):
        hidden, head = torch.randn(requests, width).half(), torch.randn(vocabulary, width).half()
        temperatures, banned = torch.rand(requests) + 0.5, torch.rand(vocabulary) < 0.1

    logits = flag_gems.gemm(
        hidden,
        head.T,
        epilogue=capped_and_tempered,
        epilogue_args=(temperatures, banned, cap),
        out_dtype=torch.float32,
    )

    wanted = cap * torch.tanh(hidden.float() @ head.float().T / cap) / temperatures[:, None]
    torch.testing.assert_close(logits, wanted.masked_fill(banned, -torch.inf), rtol=1e-4, atol=1e-3)
    print("The fused logits match PyTorch's.")
    flag_gems.report()


if __name__ == "__main__":
    main()
