"""Compares each call that runs on Triton with PyTorch's own result, while a program runs."""
