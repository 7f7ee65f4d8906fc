# mypy: allow-untyped-defs, allow-incomplete-defs
import triton


@triton.jit
def same(x):
    return x
