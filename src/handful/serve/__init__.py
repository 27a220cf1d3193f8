"""A local page and a JSON endpoint for a classifier."""
