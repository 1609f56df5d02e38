# Needs the wandb extra. Any further key goes to wandb.init.
wandb:
  _target_: leanloop.trackers.wandb.WandB
  project: ${oc.env:WANDB_PROJECT,leanloop}
  mode: null # online or offline; null is WANDB_MODE, or else online
