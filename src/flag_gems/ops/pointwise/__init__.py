"""Elementwise ops. Each is a scalar function and a rule; the engine is in `ops/mapping`."""
