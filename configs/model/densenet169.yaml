# 12 million parameters.
name: densenet169
