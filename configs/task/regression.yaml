# One or more numbers for each sample.
name: regression
