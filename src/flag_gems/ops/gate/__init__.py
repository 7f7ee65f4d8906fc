"""The gate of SwiGLU and GeGLU: activation(gate) * up, in one pass each way."""
