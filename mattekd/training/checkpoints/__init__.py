"""A run's folder, and carrying on from what it holds."""
