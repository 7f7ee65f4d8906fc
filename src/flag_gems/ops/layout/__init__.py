"""Ops that move elements and compute nothing, and the layouts that ATen gives to results."""
