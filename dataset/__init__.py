"""Folders to batches. A sample depends only on its seed, set, epoch and index."""

from mattekd.short_names import share_modules

share_modules(__name__)
