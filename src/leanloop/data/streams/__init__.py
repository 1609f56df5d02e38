"""Reading an `IterableDataset`, which has no index to divide it by or to resume from.

`passes.py` makes one pass repeatable. `lanes.py` is what `leanloop.DataLoader` does with such
passes in its workers, and `numbered.py` what the trainer does.
"""
