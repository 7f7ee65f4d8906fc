"""What the tuner and the benchmarks share: scratch tensors, result checks and clocks."""
