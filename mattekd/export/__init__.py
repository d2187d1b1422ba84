"""Writing a network for other runtimes, and checking what was written."""
