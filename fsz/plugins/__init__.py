"""The hooks, the registry of what plugins offer, and the scaffold of a new plugin."""
