"""What is held out, and the tasks that test a model."""
