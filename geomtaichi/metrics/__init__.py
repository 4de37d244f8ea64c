"""How far apart two shapes are: the earth mover's distance, and the scores that papers report."""
