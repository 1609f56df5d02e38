"""Loading any kind of sample: the source, the order, the workers and the batches."""
