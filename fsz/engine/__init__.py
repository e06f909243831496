"""Builds, trains and evaluates models. It knows no method by name."""
