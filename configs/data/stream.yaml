# A new sample from data.function at every position.
source: stream
