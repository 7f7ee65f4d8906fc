"""Builds, installs and removes op packs."""
