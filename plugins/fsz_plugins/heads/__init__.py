"""Query features and the task to logits."""
