"""The memory log and the guard, as callbacks of other people's trainers."""
