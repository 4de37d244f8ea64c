"""Losses that keep surfaces apart, and the terms that they share with the theseus costs."""
