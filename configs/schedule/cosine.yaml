# A warm-up, and then a decay along half a cosine wave.
name: cosine
