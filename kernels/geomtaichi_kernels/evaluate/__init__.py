"""Forward, adjoint and tangent kernels, at the integers that a search found."""
