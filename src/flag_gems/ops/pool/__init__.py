"""Pooling and `col2im`: one lane for each element of the result, which gathers what it needs."""
