"""What a release promises: its public signatures, its command's flags, and its pickles.

To record a release, run this file with that release's code: `python tests/release.py tests/data/COMMIT`.
A stored object's name is that of its class, and after a hyphen anything that tells two of a class apart.
"""

import argparse
import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path
from unittest import mock

import torch

import geomtaichi as gt
from geomtaichi.cli import main
from geomtaichi.compat import pytorch3d

LAYER = "geomtaichi.compat.pytorch3d"
MODULES = [
    *(f"geomtaichi{part}" for part in ("", ".plot", ".samples", ".theseus")),
    *(f"{LAYER}.{part}" for part in ("io", "loss", "ops", "structures", "utils", "_C")),
]


def parameters(function):
    """[name, kind, the default's repr or None] for each parameter."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """The methods and properties that a class has from this package."""
    found = {}
    for base in reversed(kind.__mro__):
        for name, member in vars(base).items() if base.__module__.startswith("geomtaichi") else ():
            if name in ("__init__", "__len__", "__getitem__") or not name.startswith("_"):
                found[name] = parameters(member) if inspect.isfunction(member) else None
    return found


def surface(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in getattr(module, "__all__", ["point_face_dist_forward"]):
        value = getattr(module, name)
        found[name] = parameters(value) if inspect.isfunction(value) else None
        if inspect.isclass(value):
            found |= {f"{name}.{member}": shape for member, shape in members(value).items()}
    return found


def flags():
    """For each command, each argument's place, default, choices and whether it takes a value."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, mock.patch("sys.stderr"):
        try:
            main([])
        except SystemExit:
            top = parse.call_args.args[0]
    commands = next(action.choices for action in top._actions if isinstance(action.choices, dict))
    return {
        command: {
            flag: {
                "default": action.default,
                "required": action.required,
                "nargs": action.nargs,
                "choices": list(action.choices or ()),
            }
            for place, action in enumerate(parser._actions)
            for flag in action.option_strings or [f"argument {place}"]
        }
        for command, parser in {"": top, **commands}.items()
    }


def objects(folder):
    """One of each public object that can be pickled."""
    torch.manual_seed(0)
    mesh = verts, faces = gt.ico_sphere(0)
    points = torch.randn(7, 3)
    fit = gt.fit_mesh(*gt.ico_sphere(1), verts, faces, steps=2)
    meshes = pytorch3d.structures.Meshes([verts, verts[:6] * 2], [faces, faces[:1] % 6])
    meshes.edges_packed()  # Fills its cache, which is pickled too.
    gt.save_mesh(folder / "mesh.obj", verts, faces)
    _, obj_faces, obj_properties = pytorch3d.io.load_obj(folder / "mesh.obj")
    (folder / "mesh.obj").unlink()
    pose, mesh_index, point_index = torch.eye(4), gt.MeshIndex(verts, faces), gt.PointIndex(verts)
    return {
        "Mesh": mesh,
        "MeshIndex": mesh_index,
        "PointIndex": gt.PointIndex(points.double(), lengths=torch.tensor(5)),
        "MeshTopology": gt.MeshTopology(faces, len(verts)),
        "ClosestPoint": gt.closest_point(points, verts, faces),
        "Neighbors": gt.knn(points, verts, 2),
        "DistanceJacobian": gt.point_face_jacobian(points, verts, faces),
        "SurfaceSamples": gt.sample_surface(verts, faces, 5),
        "Registration": gt.register(gt.sample_surface(verts, faces, 20).points + 0.01, verts, faces),
        "MeshFit": fit,
        "FitStep": fit.history[0],
        "Meshes": meshes,
        "Pointclouds": pytorch3d.structures.Pointclouds([points, verts], normals=[-points, verts]),
        "KNN": pytorch3d.ops.knn_points(points[None], verts[None], K=2, return_nn=True),
        "Faces": obj_faces,
        "Properties": obj_properties,
        "RigidMeshCost": gt.theseus.RigidMeshCost(pose, points, mesh_index, robust="cauchy", scale=0.3),
        "RigidCloudCost": gt.theseus.RigidCloudCost(pose, points, point_index, normals=verts),
        "PointMeshCost": gt.theseus.PointMeshCost(points, mesh_index, weights=torch.rand(7)),
        "MeshIndex-frozen": gt.MeshIndex(verts, faces, frozen=True),
        "PointIndex-frozen": gt.PointIndex(points, frozen=True),
        "MeshTopology-padded": gt.MeshTopology(torch.stack([faces, faces % 5]), len(verts), compact=False),
        "RayHit": gt.raycast(points, -points, verts, faces),
        "MeshDistance": gt.mesh_distance(verts, faces, verts + 3, faces),
        "Voxels": gt.voxel_downsample(points, 2.0),
        "Registration-failed": gt.register(torch.randn(2, 30, 3), verts, faces),
        "SimilarityTransform": pytorch3d.ops.corresponding_points_alignment(points[None], points[None] + 1),
        "ICPSolution": pytorch3d.ops.iterative_closest_point(points[None], points[None] + 0.1),
        **costs(points, verts, faces),
    }


# Pickles name these functions as `release.NAME`.
def stretch(corners, length):
    return (corners[0] - corners[1]).norm() - length


def shifted(offset):
    return gt.ico_sphere(0).verts + offset[:, None]


def squares(optim_vars, aux_vars):
    return optim_vars[0].tensor.square() - aux_vars[0].tensor


def carried(optim_vars, aux_vars):
    return optim_vars[0].transform_from(aux_vars[0].tensor).tensor


def costs(points, verts, faces):
    import theseus as th

    def free():
        return th.Vector(tensor=(verts + 0.1 * torch.randn_like(verts)).view(1, -1))

    ours, edges, shift = gt.theseus, gt.mesh_edges(faces), th.Vector(tensor=torch.rand(1, 3))
    tangled = torch.cat([verts, verts + 0.4]), torch.cat([faces, faces + len(verts)])
    robust = th.RobustCostFunction(
        ours.ScanMeshCost(free(), faces, points), th.HuberLoss, th.Variable(-torch.ones(1, 1))
    )
    objective = th.Objective()
    objective.add(robust)
    th.LevenbergMarquardt(objective, ours.SparseSolver)
    on_a_group = ours.ForwardAutoDiffCost([th.SE3.rand(1)], carried, 3, aux_vars=[points[:1]])
    on_a_group.jacobians()  # Finds that it has no forward mode, and remembers that.
    return {
        "ScanMeshCost": ours.ScanMeshCost(free(), faces, points, normals=points, max_distance=1.0),
        "ScanMeshCost-model": ours.ScanMeshCost([shift], faces, points, model=shifted),
        "PointMeshCost-faces": ours.PointMeshCost(free(), gt.MeshIndex(verts, faces), faces=faces),
        "LaplacianCost": ours.LaplacianCost(free(), faces, verts, robust="huber", scale=0.1),
        "ArapCost": ours.ArapCost(free(), faces, verts, weights=torch.rand(len(verts))),
        "ArapCost-fixed": ours.ArapCost(free(), faces, verts, rotations="fixed"),
        "LandmarkCost": ours.LandmarkCost(free(), torch.tensor([3, -1, 5]), points[:3], cost_weight=2),
        "ElementCost": ours.ElementCost(free(), edges, stretch, data=[torch.rand(len(edges))]),
        "DepthCost": ours.DepthCost(free(), faces, torch.zeros(3), points, torch.rand(len(points))),
        "CollisionCost": ours.CollisionCost(free(), faces, verts + 0.9, faces),
        "SelfCollisionCost": ours.SelfCollisionCost(*tangled),
        "ForwardAutoDiffCost": ours.ForwardAutoDiffCost([shift], squares, 3, aux_vars=[points[:1]]),
        "ForwardAutoDiffCost-group": on_a_group,
        "RobustCostFunction": robust,
    }


def values(thing):
    """What a user can get from an object, as plain lists and dicts."""
    queries = torch.tensor([[0.3, 0.1, 0.2], [1.5, -0.4, 0.9]])
    if isinstance(thing, torch.Tensor):
        return {"dtype": str(thing.dtype), "values": thing.tolist()}
    if isinstance(thing, gt.DistanceJacobian):
        return values([*thing, thing.sparse().to_dense()])
    if isinstance(thing, gt.Registration) and not thing.converged.all():
        return values([*thing, thing.message])
    if hasattr(thing, "_fields"):
        return {field: values(value) for field, value in zip(thing._fields, thing)}
    if isinstance(thing, list | tuple):
        return list(map(values, thing))
    if isinstance(thing, gt.MeshIndex):
        return values([thing.verts, thing.faces, thing.signed_distance(queries)])
    if isinstance(thing, gt.PointIndex):
        return values([thing.points, thing.lengths, thing.knn(queries, 2)])
    if isinstance(thing, gt.MeshTopology):
        return values([thing.num_verts, thing.faces, thing.edges, thing.face_edges])
    if isinstance(thing, pytorch3d.structures.Meshes):
        return values([thing.verts_list(), thing.faces_list(), thing.edges_packed(), thing.verts_padded()])
    if isinstance(thing, pytorch3d.structures.Pointclouds):
        return values([thing.points_list(), thing.normals_list(), thing.points_padded()])
    if hasattr(thing, "jacobians"):
        jacobians, error = thing.weighted_jacobians_error()
        return values([[list(jacobians), error], thing.copy().error()])
    return thing


def record(folder):
    folder.mkdir(parents=True, exist_ok=True)
    stored = objects(folder)
    for name, thing in stored.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
    facts = {
        "names": {module: surface(module) for module in MODULES},
        "fields": {name: thing._fields for name, thing in stored.items() if hasattr(thing, "_fields")},
        "flags": flags(),
        "values": {name: values(thing) for name, thing in stored.items()},
    }
    for name, groups in facts.items():
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(group)}" for key, group in groups.items())
        (folder / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    importlib.import_module("release").record(Path(sys.argv[1]))  # So that no pickle names `__main__`.
