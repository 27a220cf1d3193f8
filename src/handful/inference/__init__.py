"""Engines behind one protocol: pixels in, features out."""
