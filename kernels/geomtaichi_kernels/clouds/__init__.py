"""Kernels for the local shape of clouds, and for registering them."""
