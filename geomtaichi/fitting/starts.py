"""A state of a scene in which nothing crosses, as near its rest as can be found."""

import torch
from torch import Tensor

from geomtaichi.core.vectors import area_vectors, unit
from geomtaichi.fitting import tuning
from geomtaichi.fitting.scene import Scene
from geomtaichi.fitting.smoothing import Smoother
from geomtaichi.index import MeshIndex
from geomtaichi.mesh.normals import vertex_normals
from geomtaichi.mesh.primitives import ico_sphere
from geomtaichi.mesh.sampling import interpolate
from geomtaichi.ops import knn, orient_faces
from geomtaichi.surfaces.welding import components


def way_out(scene: Scene, reach: float) -> list[Tensor] | None:
    """A path of states from the rest to one without faults.

    Changes race, each by a `reach` that grows: shrinking the obstacle, shrinking the mesh, and shifting it. A
    sheet on a solid is neither shrunk nor shifted, or it would come off.
    """
    rest = scene.level.rest
    if not len(faults := scene.faults(rest)):
        return [rest]
    ours = (torch.arange(len(rest), device=rest.device) < scene.own)[:, None]
    worn = scene.solids == [False, True]
    body = _Guide(rest, scene.parts[1]) if scene.solids[1] else None
    shrinkings = [] if scene.alone else [_Shrinking(scene, faults, ~ours, body)]
    if body and worn:
        shrinkings.insert(0, _Shrinking(scene, faults, ~ours, body.alike(rest, scene.parts[0])))
    else:
        shrinkings.append(_Shrinking(scene, faults, ours, None))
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


class _Guide:
    """A surface with a lower side, under which points can sink."""

    def __init__(self, verts: Tensor, faces: Tensor) -> None:
        self.faces = faces
        self.index = MeshIndex(verts, faces, frozen=True)
        self.normals = vertex_normals(verts, faces)

    def heights(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """(N,) over the nearest tangent plane, so that a sheet goes on past its border; and the normal."""
        found = self.index.closest_point(points)
        normals = unit(interpolate(self.normals, self.faces, found.face, found.barycentric))
        return ((points - found.point) * normals).sum(1), normals

    def alike(self, verts: Tensor, faces: Tensor) -> "_Guide":
        """Another surface, with each piece wound to face as this one does."""
        faces = orient_faces(verts, faces)
        faces = faces[faces[:, 0] >= 0]
        corners, pieces = verts[faces], components(verts, faces)
        agreement = (area_vectors(corners) * self.heights(corners.mean(1))[1]).sum(1)
        votes = torch.zeros_like(agreement).index_add_(0, pieces, agreement)
        return _Guide(verts, faces.where(votes[pieces, None] >= 0, faces.flip(1)))

    def sunk(self, points: Tensor, depth: float) -> Tensor:
        """`points` (N, 3) moved towards `depth` under it, by ever shorter steps that must gain."""
        for turn in range(tuning.SINKINGS):
            heights, normals = self.heights(points)
            steps = heights.relu() + (depth + heights.clamp(max=0)).relu() / 2**turn
            trial = points - steps[:, None] * normals
            points = trial.where((self.heights(trial)[0] < heights)[:, None], points)
        return points


class _Shrinking:
    """Smooths the `chosen` (V, 1) vertices round the faults, which draws a limb back to its root, and at last
    a whole piece to a point.

    Smoothing also fills hollows. So a solid also sinks under a `guide`, as in Sacht, Vouga and Jacobson
    (2015). Under its own surface a limb shrinks along its axis. Under a garment it finds a sleeve that it has
    missed.
    """

    def __init__(self, scene: Scene, faults: Tensor, chosen: Tensor, guide: _Guide | None) -> None:
        self.scene = scene
        self.chosen = chosen
        self.rest = scene.level.rest
        self.guide = guide
        self.smoother = Smoother(scene.level, True, tuning.SHRINKING_TOLERANCE)
        self.spacing = scene.level.spacing()[:, None]
        self.lengths = torch.zeros_like(self.spacing)
        self.path = [self.rest]
        self.faults = faults

    def widen(self, reach: float) -> bool:
        """Add a state to the path, and say whether it is without faults."""
        region = self.chosen & (knn(self.rest, self.rest[self.faults]).distance < reach)
        if self.guide:
            verts = self._smoothed(self.path[-1], region * reach * tuning.SMOOTHED)
            verts[region[:, 0]] = self.guide.sunk(verts[region[:, 0]], reach)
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
