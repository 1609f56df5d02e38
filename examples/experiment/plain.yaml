# @package _global_
data:
  datasets:
    train: {_target_: examples.plain.Stripes, part: train}
    val: {_target_: examples.plain.Stripes, part: val}
model: {_target_: examples.plain.Net, width: 16}
optimizer: {_target_: torch.optim.SGD, lr: 0.1, nesterov: true, weight_decay: 0.0}
schedule: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.1}
task: {label_smoothing: 0.0}
