"""From a checkpoint to a result, or to predictions."""
