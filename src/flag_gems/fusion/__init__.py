"""Fuses the layers of any model: found as they first run, captured by Dynamo, and rewritten by patterns."""
