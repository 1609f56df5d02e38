# @package _global_
# Search for the best validation metric. Needs the optuna extra.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize # minimize, if your task's best metric is a loss
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0
    sampler:
      seed: 0 # a repeated search then draws the same trials, and skips those that finished
      n_startup_trials: 6
    params:
      optimizer.lr: tag(log, interval(3e-5, 3e-3))
      optimizer.weight_decay: tag(log, interval(1e-3, 0.3))
