"""Gathers and scatters: ops that read or write the elements that index tensors select."""
