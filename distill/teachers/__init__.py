"""The networks that a student learns from."""
