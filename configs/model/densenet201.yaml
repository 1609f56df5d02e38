# 18 million parameters.
name: densenet201
