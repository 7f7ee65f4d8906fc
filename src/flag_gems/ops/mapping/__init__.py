"""Applies a `@triton.jit` function at each element of a shape: the engine of pointwise ops and gathers."""
