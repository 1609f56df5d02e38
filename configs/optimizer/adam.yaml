# Adam adds its weight decay to the gradient, where AdamW's amount would be far too much.
name: adam
weight_decay: ${if_own:optimizer,null,0.0}
