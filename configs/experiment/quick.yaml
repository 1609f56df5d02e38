# @package _global_
# A good model in a few minutes: a linear head on DINOv2's features. It needs the timm extra.
# docs/quick.md says when to use it, and docs/benchmarks.md has its scores.
defaults:
  - override /model: dinov2_small

model:
  pretrained: ${if_own:model,null,true}
  freeze: true
data:
  image_size: 224 # its own 518 takes seven times as long
trainer:
  epochs: 20
