"""Pictures of meshes and clouds. They need matplotlib or plotly, which the `plot` extra installs."""

from geomtaichi.plot.interactive import view
from geomtaichi.plot.pictures import save, show

__all__ = ["save", "show", "view"]
