"""Trying a run's data and stages without training."""
