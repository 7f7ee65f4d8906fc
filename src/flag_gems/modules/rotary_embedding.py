import torch
from torch import Tensor

from flag_gems.ops.rope.ops import apply_rotary_pos_emb

__all__ = ["GemsRope", "gems_rope_forward"]


def gems_rope_forward(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    return apply_rotary_pos_emb(query, key, cos, sin, position_ids, rotary_interleaved, inplace)


class GemsRope(torch.nn.Module):
    """Rotates the first `rotary_dim` features of each head, at frequencies base^(-2i / rotary_dim)."""

    cos_cached: Tensor
    sin_cached: Tensor

    def __init__(
        self,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        rotary_interleaved: bool,
        dtype: torch.dtype,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        self.rotary_interleaved = rotary_interleaved
        frequencies = base ** -(
            torch.arange(0, rotary_dim, 2, dtype=torch.float32, device=device) / rotary_dim
        )
        angles = (
            torch.arange(max_position_embeddings, dtype=torch.float32, device=device)[:, None] * frequencies
        )
        self.register_buffer("cos_cached", angles.cos().to(dtype), persistent=False)
        self.register_buffer("sin_cached", angles.sin().to(dtype), persistent=False)

    def forward(
        self, query: Tensor, key: Tensor, position_ids: Tensor | None = None, inplace: bool = False
    ) -> tuple[Tensor, Tensor]:
        tables = self.cos_cached, self.sin_cached
        return apply_rotary_pos_emb(query, key, *tables, position_ids, self.rotary_interleaved, inplace)
