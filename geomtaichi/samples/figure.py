"""A small skinned figure of twelve joints."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from geomtaichi.core.vectors import matmul
from geomtaichi.mesh.primitives import ico_sphere
from geomtaichi.ops import point_edge_distance

# Each bone's parent, the joint that it turns about, its far end, and its radius. z is up; it faces -y.
BONES = [
    (-1, (0, 0, 0.05), (0, 0, 0.42), 0.16),  # chest
    (0, (0, 0, 0.58), (0, -0.02, 0.74), 0.11),  # head
    (0, (0.2, 0, 0.45), (0.47, 0, 0.33), 0.06),  # upper arms
    (0, (-0.2, 0, 0.45), (-0.47, 0, 0.33), 0.06),
    (2, (0.47, 0, 0.33), (0.72, -0.1, 0.24), 0.05),  # forearms
    (3, (-0.47, 0, 0.33), (-0.72, -0.1, 0.24), 0.05),
    (-1, (0.1, 0, -0.1), (0.17, -0.03, -0.46), 0.08),  # thighs
    (-1, (-0.1, 0, -0.1), (-0.17, -0.03, -0.46), 0.08),
    (6, (0.17, -0.03, -0.46), (0.21, 0.02, -0.82), 0.06),  # shins
    (7, (-0.17, -0.03, -0.46), (-0.21, 0.02, -0.82), 0.06),
    (8, (0.21, 0.02, -0.85), (0.24, -0.15, -0.88), 0.045),  # feet
    (9, (-0.21, 0.02, -0.85), (-0.24, -0.15, -0.88), 0.045),
]
HIPS = (-1, (-0.06, 0, -0.04), (0.06, 0, -0.04), 0.14)  # These move with the root.


class Figure:
    """A body of capsules under linear blend skinning, in float32 on the CPU. It faces -y, and z is up.

    Call it with a root pose (B, 3, 4) and a rotation (B, 3, 3) for each of its 12 joints, to get the vertices
    (B, V, 3) of `faces` (F, 3). `offsets` (B, 3 V) move the vertices `rest` (V, 3) before they are posed.
    """

    def __init__(self) -> None:
        _, starts, ends, radii = (torch.tensor(column) for column in zip(*BONES, HIPS))
        sphere, faces = ico_sphere(2)
        # A capsule round each bone: a sphere whose halves are pulled apart.
        along = matmul(sphere, normalize(ends - starts).T).T[..., None]
        capsules = starts[:, None].lerp(ends[:, None], (0.5 + 1.5 * along).clamp(0, 1))
        self.rest = (capsules + radii[:, None, None] * sphere).flatten(0, 1)
        self.faces = (faces + len(sphere) * torch.arange(len(starts))[:, None, None]).flatten(0, 1)
        joints = starts[:-1]
        bones = torch.stack([starts, ends], 1)
        gaps = point_edge_distance(self.rest, bones, torch.tensor([[0, 1]])) - radii[:, None]
        weights = (-gaps.T.clamp(min=0) / 0.02).softmax(1)
        # Each vertex in the frame of each bone, times its weight: skinning is then one matrix product.
        local = pad(self.rest[:, None] - pad(joints, (0, 0, 0, 1)), (0, 1), value=1)
        self._weights, self._skin = weights, (weights[..., None] * local).flatten(1)
        parents = torch.tensor([parent for parent, *_ in BONES])
        self._bones = joints - pad(joints, (0, 0, 0, 1))[parents]

    def __call__(self, root: Tensor, *turns: Tensor, offsets: Tensor | None = None) -> Tensor:
        bones = self._bones[..., None].expand(len(root), -1, -1, -1)
        bottom = root.new_tensor([0, 0, 0, 1]).expand(len(root), len(BONES), 1, 4)
        moves = torch.cat([torch.cat([torch.stack(turns, 1), bones], -1), bottom], -2)
        poses: list[Tensor] = []
        for (parent, *_), move in zip(BONES, moves.unbind(1)):
            poses.append(matmul(root if parent < 0 else poses[parent], move))
        verts = matmul(torch.cat([*poses, root], -1), self._skin.T).mT
        if offsets is None:
            return verts
        blends = matmul(self._weights, torch.stack([*poses, root], 1)[..., :3].flatten(2)).unflatten(
            2, (3, 3)
        )
        return verts + (blends * offsets.unflatten(1, (-1, 1, 3))).sum(-1)
