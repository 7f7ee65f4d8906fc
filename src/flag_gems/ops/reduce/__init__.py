"""Reductions over any dimensions: one kernel, and an identity, a combine and a finish for each op."""
