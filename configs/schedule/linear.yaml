# A warm-up, and then a decay along a straight line.
name: linear
