"""Judges a candidate that nobody vouches for: it runs in one process, and the verdict is reached in another."""
