"""Ways to compare a student with a teacher. `builtin.py` has ours."""

from mattekd.distill.terms.base import Term, register_term

__all__ = ["Term", "register_term"]
