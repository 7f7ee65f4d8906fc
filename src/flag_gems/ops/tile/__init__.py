"""Device and host helpers that every tiled kernel uses."""
