"""Kernels that register clouds: features, the sums over pairs, and a pose's step."""
