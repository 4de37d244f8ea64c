"""The one tree, for points, edges and faces: its layout and its build."""
