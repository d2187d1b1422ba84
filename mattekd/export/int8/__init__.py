"""Quantising a float network to 8 bits, calibrated on footage. See docs/deploying.md."""
