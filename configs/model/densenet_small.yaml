# Nine dense layers, for tests and quick trials.
name: densenet_small
pretrained: false # no weights exist
