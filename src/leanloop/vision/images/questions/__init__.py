"""What in a folder could mean something else than the reader takes it to mean.

Where two readings are plausible, these functions raise `Unclear`. Weaker evidence becomes a
suggestion, which only `check` or a refusal shows. `reading.py` tries each before it is offered.
"""
