data:
  source: stream
  datasets: {}
  fields: null
  root: null
  labels: null
  file_column: null
  label_column: null
  split_column: null
  group_column: null
  label_separator: null
  label_pattern: null
  na_values: null
  merge_lookalikes: null
  exclude: []
  exact_names: false
  encoding: auto
  as_is: []
  image_size: 16
  resize_arrays: true
  channels: 3
  storage: mmap
  cache: none
  cache_dir: null
  repeat_to: null
  val_fraction: 0.1
  split_seed: 0
  folds: null
  fold: 0
  value_range: null
  as_displayed: true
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
  device_limit: auto
  fit: safe
  keep_freed: false
model:
  _target_: null
  options: {}
  builder: densenet
  name: densenet_small
  pretrained: false
  weights: null
  freeze: true
  activations: auto
  channels_last: auto
  dropout: 0.0
task:
  _target_: null
  options: {}
  name: classification
  label_smoothing: 0.1
  metric: auto
  higher_is_better: auto
  class_weights: null
augment:
  resize: crop
  crop_scale: 0.35
  flip: horizontal
  color_jitter: 0.0
  policy: none
  mixup: 0.0
  transforms: []
  eval_crop: 0.875
  eval_draft: false
  interpolation: bilinear
optimizer:
  _target_: null
  options: {}
  name: adamw
  lr: 0.001
  head_lr_factor: 1.0
  layer_decay: 1.0
  weight_decay: 0.05
  decay_norms_and_biases: false
  momentum: 0.9
  clip_norm: null
schedule:
  _target_: null
  options: {}
  name: cosine
  warmup: 0.25
  final_factor: 0.0
  interval: auto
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
  precision: fp32
  device: cpu
  deterministic: false
  threads: auto
  compile: false
  report: false
logger: {}
evaluate:
  split: auto
predict:
  save: none
  transform: null
export:
  onnx: auto
compare:
  steps: 20
  loader_only: false
seed: 0
run_dir: runs/v2
resume: null
checkpoint: null
format_version: 2
