"""The sections of scripts/benchmark.py. Each has a `run(options)`."""
