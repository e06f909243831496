"""What the user asked for, and the settings that it resolves to. Nothing here imports torch."""
