# One class for each sample.
name: classification
