"""A logger for each tracker. Each needs its extra, and can be deleted with its config file."""
