"""Measure, preallocate, diagnose. Imports nothing else from the package."""
