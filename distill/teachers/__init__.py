"""The networks that a student learns from."""

from mattekd.distill.teachers.plugged import register_teacher

__all__ = ["register_teacher"]
