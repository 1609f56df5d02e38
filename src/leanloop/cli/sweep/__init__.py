"""--multirun: Hydra's sweeper chooses the jobs, and each trains in a fresh process."""
