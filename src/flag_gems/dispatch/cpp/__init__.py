"""Python's side of the C++ layer, which USE_C_EXTENSION=1 turns on. See docs/cpp.md."""
