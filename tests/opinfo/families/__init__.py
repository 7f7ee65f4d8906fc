"""Which OpInfo entries exercise each family of ops."""
