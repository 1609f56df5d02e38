"""The machinery around a training loop, behind `Session`. It never imports the recipe."""
