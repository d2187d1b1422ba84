"""Distillation: a `Distiller`, the taps that its hooks read, its terms, and teachers."""

from mattekd.distill.distiller import Distiller
from mattekd.short_names import share_modules

__all__ = ["Distiller"]

share_modules(__name__)
