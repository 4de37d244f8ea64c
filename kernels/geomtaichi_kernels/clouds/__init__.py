"""Kernels for the local shape of clouds."""
