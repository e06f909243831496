"""Results: their form, their storage and their statistics. Nothing here imports torch."""
