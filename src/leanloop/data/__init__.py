"""Folder, index, order, decoding, augmentation, batch."""
