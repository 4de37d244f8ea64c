"""What the solvers and the theseus costs share: surfaces to pair with, residual blocks and linear solves."""
