"""Optimizers, gradient clipping and loss scaling: ops on lists of tensors, many to a launch."""
