# @package _global_
# A starting point for random weights: longer, with more regularisation. It has not been tuned.
model:
  pretrained: false
augment:
  policy: trivial
  mixup: 0.2
optimizer:
  lr: 2.0e-3
  head_lr_factor: 1.0
  clip_norm: 5.0
schedule:
  warmup: 0.05
trainer:
  epochs: 100
  ema: 0.995
