"""Searches a method's options on validation data, and writes the best as a registry row."""
