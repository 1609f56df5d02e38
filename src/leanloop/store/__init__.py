"""Files on disk: written whole, never over someone else's, and read in any released format."""
