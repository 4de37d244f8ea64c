"""Routines on triangles, segments and rays, and exact predicates. They know nothing of trees or launches."""
