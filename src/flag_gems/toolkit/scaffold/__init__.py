"""Writes the project that `flaggems new-op` starts an author with."""
