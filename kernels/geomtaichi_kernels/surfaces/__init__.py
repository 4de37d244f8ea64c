"""Kernels that find or change the connectivity of a mesh, or draw from it."""
