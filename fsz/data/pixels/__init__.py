"""From any image to the square of pixels that a model sees."""
