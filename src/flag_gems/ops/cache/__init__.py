"""Writing keys and values into a paged cache."""
