"""Reports, built from stored runs alone."""
