"""`flaggems tune`: times each op's variants and PyTorch's kernel, and keeps the results in a table."""
