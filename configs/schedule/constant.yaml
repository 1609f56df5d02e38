# A warm-up, and then the peak rate to the end.
name: constant
