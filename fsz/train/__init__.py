"""From a plan to a checkpoint."""
