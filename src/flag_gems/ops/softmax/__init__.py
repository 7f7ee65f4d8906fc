"""Softmax and log-softmax along any dimension, and their gradients."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
