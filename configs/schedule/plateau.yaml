# Lower the rate when the validation loss stops falling.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.3
patience: 2 # validations
