"""DenseNet, its lean block, and pretrained weights."""
