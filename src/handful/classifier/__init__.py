"""The classifier that a user fits, saves and ships."""
