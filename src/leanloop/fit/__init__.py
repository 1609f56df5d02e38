"""Predicting a run's memory, and changing its settings to fit. A fork can delete this."""
