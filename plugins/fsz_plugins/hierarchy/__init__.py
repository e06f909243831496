"""The hierarchy wrapper. docs/methods/hierarchy.md explains it."""
