# @package _global_
# One of torchvision's Datasets. It gives PIL images, so it gets what `augment` asks for.
defaults:
  - override /model: densenet_small

folder: data # a key of this example's own
data:
  image_size: 28
  datasets:
    train:
      _target_: torchvision.datasets.FashionMNIST
      root: ${folder}
      download: true
    val:
      _target_: torchvision.datasets.FashionMNIST
      root: ${folder}
      train: false
augment:
  resize: crop
  flip: horizontal
  crop_scale: 0.8
  eval_crop: 1.0
