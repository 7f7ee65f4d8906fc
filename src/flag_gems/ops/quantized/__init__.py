"""FP8 and INT8: quantising, and scaled products on the GEMM template."""
