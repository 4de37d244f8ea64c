"""The autograd Functions, and how they get through vmap, tracing and higher orders."""
