"""Softmax and log-softmax along any dimension, and their gradients."""
