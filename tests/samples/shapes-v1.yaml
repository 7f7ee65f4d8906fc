format: 1
calls:
- {op: mm, args: {a: {shape: [24, 32], dtype: float32}, b: {shape: [32, 16], dtype: float32, strides: [1, 32], offset: 1}}, tf32: true}
- op: rms_norm
  label: final norm
  args:
    x: {shape: [4, 64], dtype: bfloat16}
    residual: null
    weight: {shape: [64], dtype: bfloat16}
    dims: 1
    eps: 1e-5
    round_first: false
