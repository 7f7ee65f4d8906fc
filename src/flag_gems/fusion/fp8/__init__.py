"""`precision="fp8"` in a captured graph: which matmuls take it, and the choice at each call."""
