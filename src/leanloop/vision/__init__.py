"""Images and their models: folders and tables, decoding, augmenting, DenseNet and metrics."""
