"""The parts' contracts, and a model from a recipe or a checkpoint."""
