# @package _global_
# The default global batch of 32, in the least memory. BatchNorm then sees 8 samples at a time.
loader:
  batch_size: 8
  num_workers: 1
  prefetch_factor: 1
model:
  activations: lean
trainer:
  accumulate_steps: 4
