"""Ops that order elements, or look one up among others."""
