"""A child that cannot be traced is one node of its layer's graph, and is called as it is, with its hooks."""
