"""Images, classes, splits and episodes."""
