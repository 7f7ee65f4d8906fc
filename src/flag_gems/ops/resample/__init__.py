"""Resizing images, and sampling them at given points."""
