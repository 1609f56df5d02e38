# Every setting and its default. Override any of them: python train.py loader.num_workers=4
defaults:
  - _self_
  - data: folder
  - model: densenet121
  - task: classification
  - optimizer: adamw
  - schedule: cosine
  - logger: none
  - experiment: null
  - hparams_search: null
  - cluster: null
  - optional local: default # configs/local/default.yaml, for this machine; git ignores it
  - override hydra/job_logging: stdout
  - override hydra/hydra_logging: none

# Some defaults depend on other settings:
#   ${if_set:KEY,...,A,B}    A if any KEY is set, and otherwise B
#   ${if_own:PART,...,A,B}   A if any PART is your own, since the recipe's numbers are for its parts
#   ${model_input:NAME,B}    a timm model's own value, and B for any other model

# Without data of your own, these values replace five defaults, so that the generated demo is quick.
demo:
  enabled: ${if_own:data,false,${if_set:${data.root},false,true}}
  image_size: 32
  pretrained: false
  lr: 1.0e-3
  head_lr_factor: 1.0
  epochs: 2

data:
  source: folder # folder, stream, or your own package.module.function
  datasets: {} # any torch Datasets instead: train, and perhaps val and test, each with a _target_
  fields: null # the keys to take from a Dataset's samples, such as [image,label]
  # Class folders, or train/val/test folders of them. They may lie in a zip, in tars or at an address.
  root: null # null is the generated demo
  # A table of file names and labels, a list of them, or {train: FILE, val: FILE}. null finds them,
  # and false reads none.
  labels: null
  file_column: null # the heading of the file names; null finds it
  label_column: null # the heading of the labels, or a list of headings; null finds it
  split_column: null # the heading of the split; null finds it, and false reads none
  group_column: null # keeps, say, a patient on one side of the split; null finds it, false is none
  label_separator: null # between several labels in one cell, such as "|"
  label_pattern: null # a regular expression whose first group takes the label from the path
  na_values: null # further labels that mean "not known", such as [-1]; null asks if one might
  merge_lookalikes: null # whether Cat and cat are one class; null asks if both occur
  exclude: [] # globs of files and folders to leave out, such as ["*_mask.png"]
  exact_names: false # take a table's file names as they are, and not as addresses
  encoding: auto # of the tables, such as shift_jis; auto is UTF-8, UTF-16 or Windows-1252
  as_is: [] # rules of docs/data.md to turn off, such as [masks]; a question names its own
  # The side of the model's input, or [height,width].
  image_size: ${if_set:${demo.enabled},${demo.image_size},${model_input:image_size,224}}
  resize_arrays: ${is_given:data.image_size} # resize a Dataset's arrays and tensors as well
  channels: 3 # 1 trains on grey images
  storage: mmap # how the index is held: mmap, numpy, tensor, or list, which workers copy
  cache: none # keep reduced pixels once for all workers: none, ram or disk
  cache_dir: null # for the disk cache, indexes and the demo; null is ~/.cache/leanloop
  repeat_to: null # repeat the training index to this many entries, to imitate a large data set
  val_fraction: 0.1 # the share held out when there is no val folder
  split_seed: 0 # with each file's path, decides which files are held out
  folds: null # cross-validate: divide the training images into this many parts
  fold: 0 # the part that is held out as val, counted from 0
  value_range: null # [black,white] for 16-bit and float images; null is 0 to 65535, or 0 to 1
  as_displayed: true # apply an image's colour profile and its crop box
  on_error: skip # an unreadable image: skip it, or fail
  max_skipped: 0.2 # stop anyway when more than this share of a split is unreadable
  function: demo # data=stream: your package.module.function that makes one (input, label)
  num_classes: ${if_own:data,null,4} # for data=stream, or a Dataset without `classes`
  train_samples: 1024 # for a stream: how many samples count as an epoch
  val_samples: 256 # data=stream: how many samples are used for validation
  options: {} # anything that your own source reads

loader:
  sampling: epoch # epoch: each sample once an epoch; infinite: one stream with no boundary
  balanced: false # draw every class equally often
  batch_size: 32 # per process
  max_eval_batch_size: null # cuts the batches of a run's validation and test to this size
  num_workers: auto # 0 to 64; auto is this rank's share of the cores, at most 8
  prefetch_factor: 2 # batches that each worker keeps ready
  start_method: auto # fork, spawn or forkserver; auto is fork on Linux and spawn elsewhere
  pin_memory: auto # true or false; auto pins on CUDA
  timeout: 600 # seconds without a batch before a worker counts as hung

memory:
  # When big buffers get their memory: zeros commits it at the start, empty only reserves
  # addresses, and none allocates each buffer when it is first needed.
  preallocate: zeros
  limit: auto # the most that the run's processes may hold, such as 8GiB; auto is all that is free
  device_limit: auto # the same for the GPU; with a size, leanloop plan needs no GPU
  # What a run may change in order to fit. safe: what leaves the weights the same up to rounding.
  # all: also the batch size, at the same global batch. off: nothing.
  fit: safe
  # Let glibc keep large freed blocks, which is faster but raises the peak. auto does so on a CPU,
  # unless the model is the lean DenseNet or memory is short.
  keep_freed: auto
  probe: true # name the line and the variables behind the peak and behind any growth

# In the next four sections, a _target_ builds any class or function. Its arguments are the keys
# that you add, and those under options.
model:
  _target_: null
  builder: densenet # densenet, timm, torchvision, or your own package.module.function
  name: densenet121 # the architecture
  # Start from ImageNet weights. With a _target_, this and dropout are null, which leaves them to it.
  pretrained: ${if_own:model,null,${if_set:${demo.enabled},${demo.pretrained},true}}
  weights: null # start from this file or run instead, with a new head if the classes differ
  freeze: false # train the head only
  cache_features: true # with freeze: run the body once for each image, so without augmentation
  activations: auto # lean, checkpoint or standard; auto is lean for a DenseNet, on a GPU only if needed
  channels_last: auto # the faster layout, which x.view() cannot take; auto is off for a _target_ or MPS
  dropout: ${if_own:model,null,0.0} # after each dense layer; else before the head
  options: {} # keyword arguments for timm or torchvision, or anything that your own builder reads

task:
  _target_: null
  name: classification # multilabel, regression, or your own package.module.Class
  # The share of each target spread over all classes. null leaves it to a _target_.
  label_smoothing: ${if_own:task,null,${if_task:multilabel,regression,0.0,${if_own:data,0.0,0.1}}}
  metric: auto # which of the task's metrics picks best.pt
  higher_is_better: auto # of that metric; auto knows the usual names, and otherwise asks
  class_weights: null # in the loss: balanced, or a list with a weight for each class
  options: {} # anything that your own task reads

augment:
  # crop takes a part of the picture, and so does squash, which first makes it square to evaluate.
  # The others keep all of it: pad adds black borders, and stretch distorts it.
  # A Dataset is stretched, unless you change crop_scale. A regression is padded and not flipped,
  # since a crop or a flip would change a size, a count or a position.
  resize: ${if_task:regression,pad,${if_set:${data.datasets},${if_set:${differs:${augment.crop_scale},0.35},crop,stretch},${model_input:resize,crop}}}
  crop_scale: 0.35 # a random crop covers at least this share of the picture
  flip: ${if_task:regression,none,${if_set:${data.datasets},none,horizontal}} # none, horizontal or both
  color_jitter: 0.0 # how far brightness, contrast and saturation vary
  policy: none # trivial for TrivialAugment, rand for RandAugment
  mixup: 0.0 # mixup's alpha, such as 0.2; 0 is off
  transforms: [] # your own torchvision transforms, each with a _target_, run on the uint8 crop
  eval_crop: ${model_input:eval_crop,0.875} # evaluation's centre crop, as a share of the shorter side
  eval_draft: false # evaluate on images decoded at reduced size: faster, but other pixels
  interpolation: ${model_input:interpolation,bilinear} # of every resize: bilinear or bicubic

# An optimizer is your own if it has a _target_, or another name than the chosen preset's. null then
# leaves a value to the optimizer itself.
optimizer:
  _target_: null
  name: adamw # any optimizer in torch.optim
  # The peak learning rate. For Adam and AdamW, auto takes it from the scale of the initial weights.
  lr: ${if_own:optimizer,null,${if_set:${demo.enabled},${demo.lr},4.0e-4}}
  # A new head, and a task's own parameters, train at this multiple of the rate.
  head_lr_factor: ${if_own:model,optimizer,1.0,${if_set:${demo.enabled},${demo.head_lr_factor},10.0}}
  layer_decay: 1.0 # each quarter of the body trains at this share of the next quarter's rate
  weight_decay: ${if_own:optimizer,null,0.05}
  decay_norms_and_biases: ${if_own:optimizer,true,false} # whether the weight decay covers them
  momentum: ${if_own:optimizer,null,0.9} # for the optimizers that take one, such as sgd
  clip_norm: null # clip the gradient to this norm
  options: {} # further keyword arguments, as in +optimizer.options.nesterov=true

schedule:
  _target_: null
  name: cosine # the decay after the warm-up: cosine, linear or constant
  warmup: 0.25 # the share of the run over which the rate rises
  final_factor: 0.0 # the last rate, as a share of the peak
  interval: auto # a _target_ advances at each step or each epoch; auto is as its docs have it, or asks
  options: {} # arguments for a _target_

trainer:
  epochs: ${if_set:${demo.enabled},${demo.epochs},6} # the length in passes over the training data
  max_steps: null # the length in optimizer steps; wins over epochs
  eval_every: null # steps between validations; null is an epoch's worth
  log_every: 10 # steps between rows in the logs
  checkpoint_every: null # steps between saves, besides those at each validation
  checkpoint_minutes: 5 # save at least this often
  stop_after: null # pause at this step with exit status 75, leaving the schedule alone
  patience: null # stop early after this many validations without a new best
  ema: null # validate and keep an average of the weights with this decay, such as 0.99
  accumulate_steps: 1 # batches in each optimizer step
  precision: auto # fp32, bf16 or fp16; auto is bf16 where the hardware has it, else fp16 on a GPU
  device: auto # cpu, cuda:N or mps; auto is the visible GPU with the most free memory for each run on it
  deterministic: false # repeatable kernels on a GPU, which are slower
  threads: auto # compute threads; auto is OMP_NUM_THREADS, or this rank's share of the cores
  compile: false # torch.compile the model
  report: true # write report.html, now and then and at the end

logger: {} # trackers by name, each with a _target_; choose them with logger=[tensorboard,mlflow]

evaluate:
  split: auto # train, val, test or all; auto is test, else val, or all of an unsplit folder

predict:
  save: none # also write logits or embeddings to a .npy
  transform: null # for a run on your own data: center_crop, or your function of a PIL image

export:
  onnx: auto # true or false; auto writes ONNX if the extra is installed

compare:
  steps: 20 # the length of each run
  loader_only: false # time the loader without the model

seed: 0 # decides the initial weights, the order and the augmentation
run_dir: null # where to write; null is a new folder under outputs/
resume: null # continue the run in this directory, with its own settings
checkpoint: null # for evaluate, predict and export: a file, or a run directory for its best
format_version: 2 # of these settings, so that a later release can read a run's saved ones

hydra:
  sweep:
    dir: outputs/sweep_${now:%Y-%m-%d_%H-%M-%S}
  job_logging: # your own code's loggers are shown from INFO up, and these libraries' from WARNING
    loggers:
      aiobotocore: {level: WARNING}
      alembic: {level: WARNING}
      botocore: {level: WARNING}
      fontTools: {level: WARNING}
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
      matplotlib: {level: WARNING}
      numexpr: {level: WARNING}
      onnx_ir: {level: WARNING}
      onnxscript: {level: WARNING}
      timm: {level: WARNING}
