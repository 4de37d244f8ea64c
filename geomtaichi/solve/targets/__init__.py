"""The meshes and clouds that the solvers fit to: their frames, patches and nearest points."""
