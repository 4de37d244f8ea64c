"""Residuals whose rows each touch a few vertices, and the sparse solver under `fit_mesh` and theseus."""
