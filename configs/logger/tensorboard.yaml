# Needs the tensorboard extra.
tensorboard:
  _target_: leanloop.trackers.tensorboard.TensorBoard
