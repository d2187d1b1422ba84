"""Distillation: teachers, the taps that are read, and the terms that compare them."""
