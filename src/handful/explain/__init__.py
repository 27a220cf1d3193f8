"""Heatmaps of the image regions that support a prediction."""
