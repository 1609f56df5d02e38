# @package _global_
# One or more numbers for each sample.
task:
  name: regression
  label_smoothing: 0.0
augment: # a crop or a flip would change a size, a count or a position
  resize: pad
  flip: none
