"""Fast, exact, differentiable distance and neighbour queries for PyTorch."""
