"""The part that a fork edits. Start with loop.py."""
