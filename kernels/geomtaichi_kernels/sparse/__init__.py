"""Sparse Jacobians over nodes of three unknowns: their products, and conjugate gradients on them."""
