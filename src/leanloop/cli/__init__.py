"""The command line. It is handed a recipe."""
