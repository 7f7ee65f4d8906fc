"""Mixtures of experts: the router, and the experts' MLPs on the grouped GEMM."""
