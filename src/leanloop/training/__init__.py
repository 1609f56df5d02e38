"""The loop, the task, checkpoints, signals and many devices."""
