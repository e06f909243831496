"""The commands. Each calls the steps in order."""
