"""Applies a `@triton.jit` function at every element of a shape: the engine under pointwise ops and gathers."""
