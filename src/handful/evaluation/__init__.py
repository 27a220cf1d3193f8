"""Few-shot accuracy over episodes: clean, corrupted and under attack."""
