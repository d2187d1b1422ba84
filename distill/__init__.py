"""Distillation: teachers, the taps that are read, and the terms that compare them."""

from mattekd.short_names import share_modules

share_modules(__name__)
