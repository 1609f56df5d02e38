# 7 million parameters.
name: densenet121
