data:
  source: stream
  root: null
  labels: null
  image_size: 16
  storage: mmap
  cache: none
  cache_dir: null
  repeat_to: null
  val_fraction: 0.1
  split_seed: 0
  value_range: null
  on_error: skip
  max_skipped: 0.2
  function: demo
  num_classes: 4
  train_samples: 16
  val_samples: 16
  options: {}
loader:
  sampling: epoch
  balanced: false
  batch_size: 8
  num_workers: 0
  prefetch_factor: 2
  start_method: auto
  pin_memory: auto
  timeout: 600.0
memory:
  preallocate: zeros
  limit: auto
  keep_freed: false
model:
  builder: densenet
  name: densenet_small
  pretrained: false
  weights: null
  freeze: true
  activations: auto
  dropout: 0.0
  options: {}
task:
  name: classification
  label_smoothing: 0.1
  options: {}
augment:
  crop_scale: 0.35
  flip: horizontal
  color_jitter: 0.0
  policy: none
  mixup: 0.0
  transforms: []
  eval_crop: 0.875
optimizer:
  name: adamw
  lr: 0.001
  head_lr_factor: 1.0
  weight_decay: 0.05
  momentum: 0.9
  clip_norm: null
  options: {}
schedule:
  name: cosine
  warmup: 0.25
  final_factor: 0.0
trainer:
  epochs: 2
  max_steps: 4
  eval_every: null
  log_every: 1
  checkpoint_every: null
  checkpoint_minutes: 5.0
  stop_after: 3
  patience: null
  ema: null
  accumulate_steps: 1
  precision: auto
  device: cpu
  threads: auto
  compile: false
  tensorboard: false
  report: false
evaluate:
  split: auto
predict:
  save: none
export:
  onnx: auto
compare:
  steps: 20
  loader_only: false
seed: 0
run_dir: runs/v1
resume: null
checkpoint: null
