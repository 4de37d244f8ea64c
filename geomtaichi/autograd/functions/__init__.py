"""One module for each kind of query: its searches, its formula, its Function and their typed wrappers."""
