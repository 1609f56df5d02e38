"""Every verb but train. A fork without them still trains, but has no report or `load_model`."""
