"""Predicting a run's memory from its settings, and changing those to fit."""
