"""Each module finds one kind of computation in the canonical form. docs/patterns.md says how to add one."""

from flag_gems.fusion.patterns import attention, experts, fp8_matmuls, gate, norm, projections, rope

PATTERNS = (
    attention.WRITTEN_OUT,
    attention.MASKED_SDPA,
    experts.EXPERTS,
    rope.ROTATION,
    projections.PROJECTIONS,
    fp8_matmuls.FP8_MATMULS,
    norm.NORM,
    gate.GATE,
    gate.SPELLED_GELU,
)
"""An earlier one has the first choice: the sum that ends a rotation is no residual of the next norm."""
