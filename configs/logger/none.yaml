# Only the run directory's own logs.
