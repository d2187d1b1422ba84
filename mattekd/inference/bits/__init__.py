"""Running a binary network on real bits: the C library, and its binding."""
