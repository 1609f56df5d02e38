"""`Run` and its parts: the directory, checkpoints, logs, trackers, the guard and the ranks."""
