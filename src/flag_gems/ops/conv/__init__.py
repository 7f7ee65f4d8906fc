"""Convolutions and their gradients, as implicit matrix products."""
