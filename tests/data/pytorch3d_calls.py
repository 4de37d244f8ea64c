"""Calls that are made on both pytorch3d and its stand-in, on ragged batches with large faces.

To record pytorch3d.json again, run this file with a Python that has pytorch3d and its own extension.
"""

import json
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import torch

RECORD = Path(__file__).with_name("pytorch3d.json")

OCTAHEDRON = (
    [[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]],
    [[0, 2, 4], [2, 1, 4], [1, 3, 4], [3, 0, 4], [2, 0, 5], [1, 2, 5], [3, 1, 5], [0, 3, 5]],
)
# Open, with three faces on one edge and mixed windings.
BOOK = ([[0, 0, 0], [0, 0, 2], [1, 0, 1], [0, 1, 1], [-1, -1, 1]], [[0, 1, 2], [0, 1, 3], [1, 0, 4]])

MESH_VIEWS = """verts_packed verts_padded faces_packed faces_padded edges_packed num_verts_per_mesh
num_faces_per_mesh num_edges_per_mesh mesh_to_verts_packed_first_idx mesh_to_faces_packed_first_idx
mesh_to_edges_packed_first_idx verts_packed_to_mesh_idx faces_packed_to_mesh_idx edges_packed_to_mesh_idx
verts_padded_to_packed_idx faces_packed_to_edges_packed faces_areas_packed faces_normals_packed
faces_normals_padded verts_normals_packed get_bounding_boxes"""
CLOUD_VIEWS = """points_packed points_padded normals_packed num_points_per_cloud cloud_to_packed_first_idx
packed_to_cloud_idx padded_to_packed_idx get_bounding_boxes"""


def calls(package):
    """Yields (name, function of no arguments that returns a list of tensors)."""
    ops, loss, structures, utils, helpers, native = (
        import_module(f"{package}.{name}")
        for name in ("ops", "loss", "structures", "utils", "loss.point_mesh_distance", "_C")
    )
    random = np.random.RandomState(0)

    def draw(*shape):
        return torch.tensor(random.randn(*shape), dtype=torch.float32)

    x, y, x_normals, y_normals = draw(2, 5, 3), draw(2, 6, 3), draw(2, 5, 3), draw(2, 6, 3)
    x_lengths, y_lengths = torch.tensor([3, 5]), torch.tensor([6, 2])
    verts = torch.tensor(BOOK[0] + OCTAHEDRON[0]) + 0.15 * draw(11, 3)
    faces = [torch.tensor(BOOK[1]), torch.tensor(OCTAHEDRON[1])]

    def meshes(verts):
        return structures.Meshes(list(verts.split([5, 6])), faces)

    def clouds(x):
        return structures.Pointclouds([x[0, :3], x[1]], [x_normals[0, :3], x_normals[1]])

    def with_gradients(function, *inputs):
        def run():
            leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            results = function(*leaves)
            results = [results] if torch.is_tensor(results) else [r for r in results if r is not None]
            total = sum((r.flatten() * torch.linspace(1, 2, r.numel())).sum() for r in results)
            return [*results, *torch.autograd.grad(total, leaves)]

        return run

    def packed(name, x, verts):
        mesh, cloud = meshes(verts), clouds(x)
        if "face" in name:
            cells, first = mesh.faces_packed(), mesh.mesh_to_faces_packed_first_idx()
        else:
            cells, first = mesh.edges_packed(), mesh.mesh_to_edges_packed_first_idx()
        return cloud.points_packed(), cloud.cloud_to_packed_first_idx(), verts[cells], first, 12

    def sample(verts):
        torch.manual_seed(3)
        batch = structures.Meshes([verts[:5], verts[:0], verts[5:]], [faces[0], faces[0][:0], faces[1]])
        return ops.sample_points_from_meshes(batch, 4, return_normals=True)

    for norm in (1, 2):
        yield (
            f"knn_points norm={norm}",
            with_gradients(
                lambda x, y, norm=norm: ops.knn_points(x, y, x_lengths, y_lengths, norm, 3, return_nn=True),
                x,
                y,
            ),
        )
    yield "ball_query", with_gradients(lambda x, y: ops.ball_query(x, y, x_lengths, y_lengths, 3, 2.5), x, y)
    yield (
        "sample_farthest_points",
        with_gradients(lambda y: ops.sample_farthest_points(y, y_lengths, [4, 3]), y),
    )
    yield "sample_points_from_meshes", with_gradients(sample, verts)
    yield "chamfer_distance", with_gradients(loss.chamfer_distance, x, y)
    yield (
        "chamfer_distance of Pointclouds",
        with_gradients(lambda x, y: loss.chamfer_distance(clouds(x), y, y_normals=y_normals), x, y),
    )
    for options in [("mean", "mean", 2), ("sum", "mean", 1), (None, "sum", 2)]:
        yield (
            f"chamfer_distance {options}",
            with_gradients(
                lambda x, y, normals, options=options: loss.chamfer_distance(
                    x, y, x_lengths, y_lengths, normals, y_normals, torch.tensor([0.5, 2.0]), *options
                ),
                x,
                y,
                x_normals,
            ),
        )
    for name in ("point_mesh_face_distance", "point_mesh_edge_distance"):
        yield (
            name,
            with_gradients(lambda x, v, name=name: getattr(loss, name)(meshes(v), clouds(x)), x, verts),
        )
    for name in ("point_face_distance", "face_point_distance", "point_edge_distance", "edge_point_distance"):
        yield (
            name,
            with_gradients(lambda x, v, name=name: getattr(helpers, name)(*packed(name, x, v)), x, verts),
        )
    yield (
        "point_face_dist_forward",
        lambda: native.point_face_dist_forward(*packed("face", x, verts), 5e-3)[:1],
    )
    for name, option in [
        *product(["mesh_edge_loss"], [(), (1.5,)]),
        *product(["mesh_laplacian_smoothing"], [("uniform",), ("cot",), ("cotcurv",)]),
        ("mesh_normal_consistency", ()),
    ]:
        yield (
            f"{name} {option}",
            with_gradients(
                lambda v, name=name, option=option: getattr(loss, name)(meshes(v), *option), verts
            ),
        )
    yield "Meshes", lambda: [getattr(meshes(verts), name)() for name in MESH_VIEWS.split()]
    yield "Pointclouds", lambda: [getattr(clouds(x), name)() for name in CLOUD_VIEWS.split()]
    yield (
        "ico_sphere",
        lambda: [utils.ico_sphere(1).edges_packed(), utils.ico_sphere(1).verts_packed().round(decimals=2)],
    )
    yield from extension_calls(native, draw, verts, torch.cat([faces[0], faces[1] + 5]))
    for kind, way in product(("face", "edge"), ("point_{}_dist", "{}_point_dist")):
        name, area = way.format(kind), [5e-3] * (kind == "face")

        def both_ways(name=name, area=area, kind=kind):
            arguments = packed(kind, x, verts)
            dists, idx = getattr(native, f"{name}_forward")(*arguments, *area)
            # Which of two cells at a shared corner is nearest is a tie, so the backward pass gets fixed ones.
            fixed = torch.arange(len(idx)) % 8
            return [
                dists,
                *getattr(native, f"{name}_backward")(arguments[0], arguments[2], fixed, dists.cos(), *area),
            ]

        yield f"_C.{name}", both_ways
    if package == "pytorch3d":
        for blur, clip in (0, None), (0.02, None), (0.02, 2.6):
            yield (
                f"render {blur} {clip}",
                with_gradients(lambda v, a=(blur, clip): rendered(meshes(v), *a), verts),
            )


def rendered(meshes, blur, clip):
    from pytorch3d import renderer

    meshes.textures = renderer.TexturesVertex([verts.sigmoid() for verts in meshes.verts_list()])
    cameras = renderer.FoVPerspectiveCameras(T=torch.tensor([[0.1, 0.2, 3]]))
    settings = renderer.RasterizationSettings((5, 6), blur, 9, z_clip_value=clip)
    fragments = renderer.MeshRasterizer(cameras, settings)(meshes)
    soft = renderer.BlendParams(0.01, 0.01)
    return [
        renderer.SoftSilhouetteShader(soft)(fragments, meshes)[..., 3],
        renderer.HardPhongShader(cameras=cameras)(fragments, meshes)[..., 0] * (blur == 0),
    ]


def extension_calls(native, draw, verts, faces):
    """Direct calls of the rest of the extension."""
    x, y, rows, first = draw(2, 5, 3), draw(2, 6, 3), draw(7, 2), torch.tensor([0, 2, 2])
    lengths = torch.tensor([3, 5]), torch.tensor([6, 2])
    soup, image = draw(9, 3, 3) * torch.tensor([0.9, 0.9, 0.5]) + torch.tensor([0, 0, 2]), (2, 3, 4, 2)
    soup[8, 0, 2] = -1
    pulls, face_pulls = (
        (draw(*image), draw(*image, 3), draw(*image)),
        (draw(len(faces)), torch.zeros(len(faces), 3)),
    )

    def neighbours(norm):
        idx, dists = native.knn_points_idx(x, y, *lengths, norm, 3, -1)
        return [idx, dists, *native.knn_points_backward(x, y, *lengths, idx, norm, dists.cos())]

    def layers(blur, *options):
        items = torch.tensor([0, 5]), torch.tensor([5, 4]), torch.full((9,), -1)
        face, *values = native.rasterize_meshes(soup, *items, image[1:3], blur, 2, 0, 0, *options)
        alphas = native.sigmoid_alpha_blend(values[2], face, 0.1)
        return [
            face, *values, native.rasterize_meshes_backward(soup, face, *pulls, *options[:2]),
            alphas, native.sigmoid_alpha_blend_backward(alphas.cos(), alphas, values[2], face, 0.1),
        ]  # fmt: skip

    def cubes():
        points, cells, _ = native.marching_cubes(volume, 0.3)
        return [points.sort(0).values, points[cells].det().sum().sign()]

    volume = torch.nn.functional.pad(draw(2, 1, 3).abs() + 1, (1, 1, 1, 1, 1, 1))
    for norm in 1, 2:
        yield f"_C.knn {norm}", partial(neighbours, norm)
    for options in (0, 0, 0, 0), (0, 1, 0, 1), (0.03, 0, 1, 0), (0.03, 1, 1, 0):
        yield f"_C.rasterize_meshes {options}", partial(layers, options[0], *map(bool, options[1:]))
    yield "_C.ball_query", lambda: native.ball_query(x, y, *lengths, 3, 2.5, False)
    yield (
        "_C.farthest",
        lambda: [native.sample_farthest_points(y, lengths[1], first[1:] + 1, first[1:] - 1, 3)],
    )
    yield "_C.areas", lambda: native.face_areas_normals_forward(verts, faces)
    yield "_C.areas backward", lambda: [native.face_areas_normals_backward(*face_pulls, verts, faces)]
    yield (
        "_C.padding",
        lambda: [
            padded := native.packed_to_padded(rows, first, 6),
            native.padded_to_packed(padded, first, 7),
        ],
    )
    for options in product((False, True), repeat=2):
        yield (
            f"_C.gather_scatter {options}",
            lambda a=options: [native.gather_scatter(verts, faces[:, :2], *a)],
        )
    yield "_C.pairs", lambda: [native.mesh_normal_consistency_find_verts(torch.tensor([2, 0, 1, 4, 2]))]
    yield "_C.marching_cubes", cubes


def encode(tensor):
    values = tensor.flatten().tolist()
    return [list(tensor.shape), [float(f"{v:.7g}") for v in values] if tensor.is_floating_point() else values]


if __name__ == "__main__":
    results = {"version": import_module("pytorch3d").__version__}
    results.update({name: [encode(tensor) for tensor in run()] for name, run in calls("pytorch3d")})
    lines = [
        f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in results.items()
    ]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
