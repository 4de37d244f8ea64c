"""One call of every public function."""

import torch
from torch.utils._pytree import tree_leaves

import geomtaichi as gt
from geomtaichi.compat.pytorch3d import loss, ops, structures


def compat_mesh(verts, faces):
    return structures.Meshes([verts, verts[:12] * 2], [faces, faces[:3] % 12])


def compat_cloud(points):
    return structures.Pointclouds([points, points[:30]])


def camera(points):
    return gt.Camera.look_at(points[0] / 10 + 2, size=(10, 20))


def stepped(optimizer):
    optimizer.step(lambda: optimizer.verts.sin().sum().backward())
    return optimizer.verts.detach(), optimizer.faces


def count(like, value):
    return like.new_full((), value, dtype=torch.int64)


# Each takes points (200, 3), and a mesh.
CALLS = {
    **{
        name: getattr(gt, name)
        for name in (
            "closest_point", "contains", "face_point_distance", "point_face_distance", "point_face_jacobian",
            "signed_distance", "winding_number",
        )
    },
    **{
        name: lambda p, v, f, name=name: getattr(gt, name)(v, f)
        for name in (
            "edge_loss", "face_normals", "laplacian_loss", "normal_consistency_loss", "orient_faces",
            "vertex_normals",
        )
    },
    **{
        name: lambda p, v, f, name=name: getattr(gt, name)(v, f, v + 0.3, f)
        for name in ("collision_loss", "intersections", "mesh_distance")
    },
    **{
        name: lambda p, v, f, name=name: getattr(gt, name)(v + p[: len(v)] / 3, f)
        for name in ("self_collision_loss", "self_intersections")
    },
    "arap_loss": lambda p, v, f: gt.arap_loss(v * v.cos(), v, f, method="cotangent"),
    "as_mesh": lambda p, v, f: gt.as_mesh((v, f.int())).to(torch.float64),
    "collate": lambda p, v, f: gt.collate([(gt.Mesh(v, f), p), (gt.Mesh(v[:9], f[:2] % 9), p[:5])]),
    "compare": lambda p, v, f: [gt.compare(x, (2 * v, f), thresholds=[1], samples=50) for x in (p, (v, f))],
    "volume_iou": lambda p, v, f: gt.volume_iou(v, f, v + 0.3, f, samples=50),
    "emd_loss": lambda p, v, f: gt.emd_loss(p[:42], v, squared=True),
    "match_points": lambda p, v, f: gt.match_points(p[:42], v, lengths=count(p, 20)),
    "estimate_pointcloud_local_coord_frames": lambda p, v, f: ops.estimate_pointcloud_local_coord_frames(
        p[None], 9
    ),
    "chamfer_loss": lambda p, v, f: gt.chamfer_loss(
        p, v, x_lengths=count(p, 90), trim=0.1, robust="huber", scale=1
    ),
    "edge_point_distance": lambda p, v, f: gt.edge_point_distance(p, v, f[:, :2]),
    "estimate_normals": lambda p, v, f: gt.estimate_normals(p),
    "farthest_points": lambda p, v, f: [gt.farthest_points(p, k, start=2) for k in (5, 60)],
    "fit_mesh": lambda p, v, f: gt.fit_mesh(v, f, v * v.cos(), f, steps=2),
    "fit_mesh-cloud": lambda p, v, f: gt.fit_mesh(
        v, f, p, steps=2, regularizer="arap", landmarks=(f[0], p[:3])
    ),
    "ico_sphere": lambda p, v, f: gt.ico_sphere(1, device=p.device),
    "knn": lambda p, v, f: [gt.knn(x, x, 3, radius=1, lengths=count(p, 50)) for x in (p, p.repeat(1, 2))],
    "knn-dense": lambda p, v, f: gt.knn(p.repeat(15, 1), v, 3),
    "isosurface": lambda p, v, f: gt.isosurface(
        p[:, 0].view(5, 5, 8), bounds=(-1, 1), offsets=p.view(5, 5, 8, 3)
    ),
    "orient_normals": lambda p, v, f: gt.orient_normals(torch.cat([p, p + 9]), p.repeat(2, 1), 6),
    "remesh": lambda p, v, f: gt.remesh(v, f[9:], 0.3, steps=2, crease_angle=40),
    "subdivide": lambda p, v, f: gt.subdivide(v, f, method="loop"),
    "weld": lambda p, v, f: [gt.weld(v.repeat(2, 1), f, tolerance=x) for x in (0, 1.5)],
    "components": lambda p, v, f: gt.components(v, f),
    "decimate": lambda p, v, f: gt.decimate(v, f[9:], 30),
    "interpolate": lambda p, v, f: gt.interpolate(v.repeat(1, 2), f, f[:, 0], p[:80]),
    "poisson_field": lambda p, v, f: gt.poisson_field(v, v, spacing=0.5),
    "reconstruct": lambda p, v, f: gt.reconstruct(torch.cat([v, p / p.norm(dim=1, keepdim=True)])),
    "rasterize": lambda p, v, f: gt.rasterize(v, f, camera(p)),
    "silhouette": lambda p, v, f: gt.silhouette(v, f, camera(p)),
    "silhouette_loss": lambda p, v, f: gt.silhouette_loss(v, f, camera(p), p[:, 0].view(10, 20) > 0),
    "antialias": lambda p, v, f: gt.antialias(
        p.view(10, 20, 3), v, f, camera(p), gt.rasterize(v, f, camera(p))
    ),
    "Camera": lambda p, v, f: [camera(p).project(v), camera(p).unproject(p[:, 0].view(10, 20))],
    "mesh_edges": lambda p, v, f: gt.mesh_edges(f),
    "point_distance": lambda p, v, f: gt.point_distance(p[:, None], v),
    "point_edge_distance": lambda p, v, f: gt.point_edge_distance(p, v, f[:, :2]),
    "point_mesh_loss": lambda p, v, f: gt.point_mesh_loss(p, v, f, weights=p[:, 0].abs(), trim=0.2),
    "raycast": lambda p, v, f: gt.raycast(p * 0.1, p, v, f),
    "register": lambda p, v, f: gt.register(p, v, f, starts=8, steps=3),
    "register-cloud": lambda p, v, f: gt.register(p, p + 0.1, starts="features", similarity=False, steps=3),
    "sample_surface": lambda p, v, f: gt.sample_surface(v, f, 9),
    "untangle": lambda p, v, f: gt.untangle(v, f, v + 0.9, f),
    "MeshOptimizer": lambda p, v, f: stepped(gt.MeshOptimizer(v, f, steps=3, edge_length=0.5)),
    "visible": lambda p, v, f: gt.visible(p, p[0], v, f),
    "voxel_downsample": lambda p, v, f: gt.voxel_downsample(p, 0.5),
    "MeshIndex": lambda p, v, f: gt.MeshIndex(v, f).refit(v * 2).jacobian(p).sparse().values(),
    "PointIndex": lambda p, v, f: gt.PointIndex(v).refit(v * 2).knn(p),
    "chamfer_distance": lambda p, v, f: loss.chamfer_distance(compat_cloud(p), compat_cloud(p * 2)),
    **{
        name: lambda p, v, f, name=name: getattr(loss, name)(compat_mesh(v, f))
        for name in ("mesh_edge_loss", "mesh_laplacian_smoothing", "mesh_normal_consistency")
    },
    **{
        name: lambda p, v, f, name=name: getattr(loss, name)(compat_mesh(v, f), compat_cloud(p))
        for name in ("point_mesh_edge_distance", "point_mesh_face_distance")
    },
    **{
        name: lambda p, v, f, name=name: getattr(ops, name)(p[None], p[None] + 0.05)
        for name in ("ball_query", "knn_points", "corresponding_points_alignment", "iterative_closest_point")
    },
    "estimate_pointcloud_normals": lambda p, v, f: ops.estimate_pointcloud_normals(p[None], 9),
    "knn_gather": lambda p, v, f: ops.knn_gather(v[None], f[None]),
    "sample_farthest_points": lambda p, v, f: ops.sample_farthest_points(p[None], None, 5, True),
    "sample_points_from_meshes": lambda p, v, f: ops.sample_points_from_meshes(compat_mesh(v, f), 9, True),
}  # fmt: skip


def scene(device):
    verts, faces = gt.ico_sphere(1, device=device)
    return torch.randn(200, 3, device=device).requires_grad_(), verts.requires_grad_(), faces


def with_backward(name, points, verts, faces):
    if name == "winding_number":
        points, verts = points.detach(), verts.detach()
    results = [x for x in tree_leaves(CALLS[name](points, verts, faces)) if isinstance(x, torch.Tensor)]
    sums = [x.nan_to_num(0, 0, 0).sum() for x in results if x.requires_grad]
    gradients = torch.autograd.grad(sum(sums), (points, verts), allow_unused=True) if sums else ()
    return [*results, *(gradient for gradient in gradients if gradient is not None)]
