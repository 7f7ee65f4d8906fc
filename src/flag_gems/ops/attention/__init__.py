"""FlashAttention: exact attention in memory that is linear in length."""
