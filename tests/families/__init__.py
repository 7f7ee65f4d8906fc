"""A tiny model of every causal family that transformers has, under `enable()` and without it."""
