"""What every Function shares: how it gets through vmap, tracing and higher orders to its kernels."""
