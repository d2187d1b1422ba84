"""The sets that the passes draw their samples from."""
