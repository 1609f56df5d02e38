# Adam adds its weight decay to the gradient, where AdamW's amount would be far too much.
name: adam
weight_decay: 0.0
