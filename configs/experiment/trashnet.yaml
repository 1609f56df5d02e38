# @package _global_
# For TrashNet's photos (docs/data.md says where to get them). docs/benchmarks.md has its scores.
data:
  root: data/trashnet
  cache: ram
augment:
  flip: both # taken from above, so no side is up
  color_jitter: 0.2
trainer:
  epochs: 15
  ema: 0.99
