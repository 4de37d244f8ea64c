"""The `Mesh` tuple, and what is computed from one mesh: its topology, normals and samples."""
