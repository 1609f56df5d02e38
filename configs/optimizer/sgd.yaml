# With momentum. These are customary values, and have not been tuned here.
name: sgd
lr: ${if_own:optimizer,null,0.01}
weight_decay: ${if_own:optimizer,null,1.0e-4}
