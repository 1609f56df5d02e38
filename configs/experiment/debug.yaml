# @package _global_
# A few steps of a small model in one process, where a debugger can follow everything.
defaults:
  - override /model: densenet_small

data:
  on_error: fail
loader:
  num_workers: 0
  batch_size: 8
trainer:
  max_steps: 4
  log_every: 1
  precision: fp32
