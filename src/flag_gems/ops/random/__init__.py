"""Random fills, dropout and sampling, from a counter-based generator."""
