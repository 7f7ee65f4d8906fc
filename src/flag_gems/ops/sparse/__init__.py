"""Products of a CSR matrix, and of weights that keep two elements of every four."""
