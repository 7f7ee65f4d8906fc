# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl


@triton.jit
def echo_arguments(absent, one, CONSTANT: tl.constexpr, out, number, scalar):
    """Each program writes the four numbers that it was given."""
    out += tl.program_id(0) * 4
    if absent is None:
        tl.store(out, one)
    tl.store(out + 1, CONSTANT)
    tl.store(out + 2, number)
    tl.store(out + 3, scalar)
