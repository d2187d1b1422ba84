"""Carrying a corrected matte to the frames round it."""
