# @package _global_
# Each job of a sweep as a SLURM job on one GPU. Needs the submitit extra.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    partition: null
    gpus_per_node: 1
    cpus_per_task: 8
    mem_gb: 32
    timeout_min: 240
    signal_delay_s: 120 # this long before the limit, a job saves and is put back in the queue
    max_num_timeout: 20
