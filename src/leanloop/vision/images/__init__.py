"""Image folders: finding the files and their labels, decoding, augmenting and caching."""
