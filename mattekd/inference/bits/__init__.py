"""Running `bimobilenet` on real bits: the packed file, the native kernels, and the network."""
