"""Cameras, the rasteriser and silhouettes."""
