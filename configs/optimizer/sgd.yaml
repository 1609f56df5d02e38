# With momentum. These are customary values, and have not been tuned here.
name: sgd
lr: 0.01
weight_decay: 1.0e-4
