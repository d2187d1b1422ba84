"""Changes that are made to a network in place."""
