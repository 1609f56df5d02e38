"""Predicting a run's memory, and changing its settings to fit.

Training works without this folder, but tools/ imports it.
"""
