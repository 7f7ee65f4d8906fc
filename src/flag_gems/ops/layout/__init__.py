"""Copies between memory layouts, for inputs whose strides a kernel cannot take."""
