"""Compares an op with its reference over awkward calls, and explains what differs."""
