"""Starting Taichi, launching kernels, and handing tensors to them."""
