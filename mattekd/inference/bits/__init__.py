"""Running `bimobilenet` on real bits: the packed file, the C library, and its binding."""
