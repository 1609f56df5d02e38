# @package _global_
# For random weights, tuned with densenet_small on TrashNet (docs/benchmarks.md). If a larger model
# overfits, add augment.policy=trivial augment.mixup=0.2.
model:
  pretrained: false
optimizer:
  lr: ${if_own:optimizer,null,2.0e-3}
  head_lr_factor: 1.0
  clip_norm: 5.0
schedule:
  warmup: ${if_own:schedule,0.0,0.05}
trainer:
  epochs: 100
  ema: 0.995
