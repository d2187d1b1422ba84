"""Folders to batches. A sample depends only on its seed, set, epoch and index."""
