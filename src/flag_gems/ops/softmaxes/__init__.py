"""Softmax and log-softmax along any dimension, and their gradients."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
