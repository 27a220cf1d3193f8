"""Noise, corruptions, attacks and warps on pixels in [0, 1]."""
