# @package _global_
data:
  datasets:
    train: {_target_: examples.plain.Stripes, part: train}
    val: {_target_: examples.plain.Stripes, part: val}
model: {_target_: examples.plain.Net, width: 16}
optimizer: {_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9, nesterov: true}
schedule: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.1}
