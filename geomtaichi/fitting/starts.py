"""A state of a scene in which nothing crosses, as near its rest as can be found."""

import torch
from torch import Tensor

from geomtaichi.autograd.functions.faces import distance_gradient
from geomtaichi.fitting import tuning
from geomtaichi.fitting.scene import Scene
from geomtaichi.fitting.smoothing import Smoother
from geomtaichi.index import MeshIndex
from geomtaichi.mesh.primitives import ico_sphere
from geomtaichi.ops import knn


def way_out(scene: Scene, reach: float) -> list[Tensor] | None:
    """A path of states from the rest to one without faults.

    Three changes race, each by a `reach` that grows: shrinking the obstacle, shrinking the mesh, and shifting
    it. A sheet on a solid is neither shrunk nor shifted, or it would come off.
    """
    rest = scene.level.rest
    if not len(scene.faults(rest)):
        return [rest]
    ours = (torch.arange(len(rest), device=rest.device) < scene.own)[:, None]
    worn = scene.solids == [False, True]
    shrinkings = [] if scene.alone else [_Shrinking(scene, ~ours, scene.solids[1])]
    shrinkings += [] if worn else [_Shrinking(scene, ours, False)]
    directions = rest[:0] if worn or scene.alone else ico_sphere(0, dtype=rest.dtype, device=rest.device)[0]
    while reach < tuning.WIDEST:
        for shrinking in shrinkings:
            if shrinking.widen(reach):
                return shrinking.path
        for direction in directions:
            if not len(scene.faults(shifted := rest + reach * direction * ours)):
                return [rest, shifted]
        scene.seen.clear()
        reach *= tuning.WIDENING
    return None


class _Shrinking:
    """Smooths the `chosen` (V, 1) vertices round the faults, which draws a limb back to its root, and at last
    a whole piece to a point.

    Smoothing also fills hollows. So a `solid` obstacle flows down its own signed distance too, as in Sacht,
    Vouga and Jacobson (2015): a limb then shrinks along its axis, and will grow back through a sleeve.
    """

    def __init__(self, scene: Scene, chosen: Tensor, solid: bool) -> None:
        self.scene = scene
        self.chosen = chosen
        self.rest = scene.level.rest
        self.body = MeshIndex(self.rest, scene.parts[1], frozen=True) if solid else None
        self.smoother = Smoother(scene.level, True, tuning.SHRINKING_TOLERANCE)
        self.spacing = scene.level.spacing()[:, None]
        self.lengths = torch.zeros_like(self.spacing)
        self.path = [self.rest]
        self.faults = scene.faults(self.rest)

    def widen(self, reach: float) -> bool:
        """Add a state to the path, and say whether it is without faults."""
        region = self.chosen & (knn(self.rest, self.rest[self.faults]).distance < reach)
        if self.body:
            verts = self._smoothed(self.path[-1], region * reach * tuning.SMOOTHED)
            verts[region[:, 0]] = _sunk(self.body, verts[region[:, 0]], reach)
        else:
            self.lengths.masked_fill_(region, reach)
            verts = self._smoothed(self.rest, self.lengths)
        self.path.append(verts)
        self.faults = self.scene.faults(verts)
        return not len(self.faults)

    def _smoothed(self, verts: Tensor, lengths: Tensor) -> Tensor:
        """Diffused over `lengths` (V, 1). Where that is zero they stay."""
        mass = (self.spacing / lengths).square().where(lengths > 0, tuning.PINNED)
        return verts + self.smoother.solve(mass, -self.smoother.laplacian(verts)) * (lengths > 0)


def _sunk(body: MeshIndex, points: Tensor, depth: float) -> Tensor:
    """`points` (N, 3) moved towards `depth` inside `body`, by ever shorter steps that must gain."""
    for turn in range(tuning.SINKINGS):
        found = body._find(points, signed=True)
        heights, slopes = found.distance(), distance_gradient(found.hits, points, found.verts)
        steps = heights.relu() + (depth + heights.clamp(max=0)).relu() / 2**turn
        trial = points - steps[:, None] * slopes
        points = trial.where((body.signed_distance(trial) < heights)[:, None], points)
    return points
