"""A small skinned figure of twelve joints, and a scanner that sees it from one side."""

import torch
from torch import Tensor

import geomtaichi as gt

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
    """Linear blend skinning. Call it with a root pose (B, 3, 4) and rotation vectors (B, 36), one for each
    joint, to get the vertices (B, V, 3) of `faces`."""

    def __init__(self) -> None:
        _, starts, ends, radii = (torch.tensor(column) for column in zip(*BONES, HIPS))
        sphere, faces = gt.ico_sphere(2)
        # A capsule round each bone: a sphere whose halves are pulled apart.
        along = (sphere @ torch.nn.functional.normalize(ends - starts).T).T[..., None]
        capsules = starts[:, None].lerp(ends[:, None], (0.5 + 1.5 * along).clamp(0, 1))
        self.rest = (capsules + radii[:, None, None] * sphere).flatten(0, 1)
        self.faces = (faces + len(sphere) * torch.arange(len(starts))[:, None, None]).flatten(0, 1)
        self.joints = starts[:-1]
        bones = torch.stack([starts, ends], 1)
        gaps = gt.point_edge_distance(self.rest, bones, torch.tensor([[0, 1]])) - radii[:, None]
        self.weights = (-gaps.T.clamp(min=0) / 0.02).softmax(1)

    def __call__(self, root: Tensor, angles: Tensor) -> Tensor:
        identity = torch.eye(3, dtype=angles.dtype, device=angles.device)
        turns = torch.linalg.cross(identity[None, None], angles.unflatten(1, (-1, 1, 3))).matrix_exp()
        shifts = self.joints[..., None] - turns @ self.joints[..., None]
        poses = []
        for (parent, *_), local in zip(BONES, torch.cat([turns, shifts], -1).unbind(1)):
            above = root if parent < 0 else poses[parent]
            poses.append(above[..., :3] @ local + torch.nn.functional.pad(above[..., 3:], (3, 0)))
        blended = torch.einsum("vj,bjrc->bvrc", self.weights, torch.stack([*poses, root], 1))
        return (blended[..., :3] * self.rest[:, None]).sum(-1) + blended[..., 3]


def single_view(verts: Tensor, faces: Tensor, count: int, noise: float = 0.002) -> tuple[Tensor, Tensor]:
    """`count` noisy points (P, 3) that a scanner in front of the figure sees, and their normals."""
    samples = gt.sample_surface(verts, faces, 6 * count)
    points, normals = samples.points, gt.face_normals(verts, faces)[samples.face]
    pixels, which = (points[:, ::2] / 0.025).floor().unique(dim=0, return_inverse=True)
    nearest = torch.full((len(pixels),), torch.inf).scatter_reduce(0, which, points[:, 1], "amin")
    outside = ~gt.contains(points + 0.002 * normals, verts, faces)
    seen = (outside & (normals[:, 1] < 0) & (points[:, 1] < nearest[which] + 0.04)).nonzero()[:count, 0]
    return points[seen] + noise * torch.randn(len(seen), 3), normals[seen]
