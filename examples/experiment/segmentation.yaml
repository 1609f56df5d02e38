# @package _global_
data:
  image_size: 32
  source: examples.segmentation.open_boxes
  options: { samples: 256 }
model:
  builder: examples.segmentation.build_net
task:
  name: examples.segmentation.Segmentation
optimizer:
  lr: 0.03
trainer:
  epochs: 4
