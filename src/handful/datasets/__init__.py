"""Benchmarks and custom image collections, as decoded arrays split by class."""
