"""Running a binary network on real bits: the packed file, the C library, and its binding."""
