"""Every verb but `train`."""
