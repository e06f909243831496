"""A run, checked from end to end before anything trains."""
