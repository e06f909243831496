"""Devices, processes, files, and the cache with its keys."""
