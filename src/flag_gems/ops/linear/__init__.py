"""Linear layers: how a weight is stored and multiplied, LoRA adapters, and the backward pass of them all."""
