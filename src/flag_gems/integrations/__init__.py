"""Replaces layers of other libraries that ATen only sees as many small ops."""
