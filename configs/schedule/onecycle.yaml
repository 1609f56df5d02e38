# torch's one-cycle policy, over the whole run.
_target_: torch.optim.lr_scheduler.OneCycleLR
