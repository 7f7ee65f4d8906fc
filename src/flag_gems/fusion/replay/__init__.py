"""Runs captured layers and decoding steps from CUDA graphs, where the host would keep the device waiting."""
