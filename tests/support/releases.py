"""What users can store, and what they can get from it again.

To record a version N, run `python -m tests.support.releases tests/data/stored/N` with that release's code.
So this makes each object only if the installed release has it, and spells arguments as that release does.
"""

import copy
import importlib
import inspect
import json
import sys
import tempfile
import warnings
import zlib
from functools import partial
from pathlib import Path

import torch

import geomtaichi as gt
from geomtaichi.compat import pytorch3d

VERTS, FACES = gt.ico_sphere(0)
POINTS = 1.5 * (1.7 * torch.arange(21.0).view(7, 3).square()).sin()
QUERIES = torch.tensor([[0.3, 0.1, 0.2], [1.5, -0.4, 0.9]])


def takes(function, name):
    return name in inspect.signature(function).parameters


def loaded_obj():
    with tempfile.TemporaryDirectory() as folder:
        gt.save_mesh(Path(folder, "mesh.obj"), VERTS, FACES)
        return pytorch3d.io.load_obj(Path(folder, "mesh.obj"))


def used_meshes():
    meshes = pytorch3d.structures.Meshes([VERTS, VERTS[:6] * 2], [FACES, FACES[:1] % 6])
    meshes.edges_packed()  # Fills any cache.
    return meshes


def registered_in_four_ways():
    """One scan fits, one could slide, one is far too small a part, and one is no surface."""
    on = gt.sample_surface(VERTS, FACES, 300).points
    flat = gt.sample_surface(VERTS, FACES[:1], 300).points
    return gt.register(torch.stack([on + 0.01, flat, 30 * on, 0.5 * torch.randn(300, 3)]), VERTS, FACES)


def fitted(target=VERTS, **options):
    return gt.fit_mesh(*gt.ico_sphere(1), target, FACES, **options)


def camera():
    return gt.Camera.look_at(torch.tensor([2.0, 3, 1]), size=(4, 5))


RESULTS = {
    "Mesh": lambda: gt.ico_sphere(0),
    "ClosestPoint": lambda: gt.closest_point(POINTS, VERTS, FACES),
    "Neighbors": lambda: gt.knn(POINTS, VERTS, 2),
    "DistanceJacobian": lambda: gt.point_face_jacobian(POINTS, torch.cat([VERTS, POINTS]), FACES),
    "SurfaceSamples": lambda: gt.sample_surface(VERTS, FACES, 5),
    "Registration": lambda: gt.register(gt.sample_surface(VERTS, FACES, 20).points + 0.01, VERTS, FACES),
    "Registration-batch": registered_in_four_ways,
    "MeshFit": lambda: gt.fit_mesh(VERTS, FACES, VERTS, FACES),
    "MeshFit-rough": lambda: fitted(VERTS * (1 + 2 * (torch.arange(12)[:, None] % 2)), steps=2),
    "MeshFit-stopped": lambda: fitted(callback=lambda *_: True),
    "FitStep": lambda: fitted(steps=2).history[0],
    "RayHit": lambda: gt.raycast(POINTS, -POINTS, VERTS, FACES),
    "MeshDistance": lambda: gt.mesh_distance(VERTS, FACES, VERTS + 3, FACES),
    "Voxels": lambda: gt.voxel_downsample(POINTS, 2.0),
    "Matching": lambda: gt.match_points(POINTS, VERTS[:7]),
    "Comparison": lambda: gt.compare(POINTS, (VERTS, FACES), thresholds=[0.5], samples=50),
    "Remeshed": lambda: gt.remesh(VERTS, FACES, 0.9),
    "Welded": lambda: gt.weld(VERTS[FACES].view(-1, 3), torch.arange(60).view(-1, 3)),
    "Untangled": lambda: gt.untangle(VERTS, FACES, VERTS + 1, FACES),
    "Camera": camera,
    "Fragments": lambda: gt.rasterize(VERTS, FACES, camera()),
    "KNN": lambda: pytorch3d.ops.knn_points(POINTS[None], VERTS[None], K=2, return_nn=True),
    "Faces": lambda: loaded_obj()[1],
    "Properties": lambda: loaded_obj()[2],
    "SimilarityTransform": lambda: pytorch3d.ops.corresponding_points_alignment(
        POINTS[None], POINTS[None] + 1
    ),
    "ICPSolution": lambda: pytorch3d.ops.iterative_closest_point(POINTS[None], POINTS[None] + 0.1),
}


def stepped(optimizer):
    optimizer.zero_grad()
    optimizer.step(lambda: optimizer.verts.sin().sum().backward())
    return optimizer


class Model(torch.nn.Module):
    """A user's model, with a mesh of its own and indexes of it."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("verts", size * VERTS)
        self.weight = torch.nn.Parameter(torch.tensor(size))
        self.mesh, self.cloud = gt.MeshIndex(self.verts, FACES.clone()), gt.PointIndex(self.verts)
        self.topology = gt.MeshTopology(FACES, len(VERTS))

    def forward(self):
        distances = self.mesh.distance(QUERIES) + self.cloud.knn(QUERIES).distance[:, 0]
        return self.weight * distances + gt.edge_loss(self.verts, self.topology)


OBJECTS = {
    "MeshIndex": lambda: gt.MeshIndex(VERTS, FACES),
    "MeshIndex-frozen": lambda: gt.MeshIndex(VERTS, FACES, frozen=True),
    "PointIndex": lambda: gt.PointIndex(POINTS.double(), lengths=torch.tensor(5)),
    "PointIndex-frozen": lambda: gt.PointIndex(POINTS, frozen=True),
    "MeshTopology": lambda: gt.MeshTopology(FACES, len(VERTS)),
    "MeshTopology-padded": lambda: gt.MeshTopology(torch.stack([FACES, FACES % 5]), 12, compact=False),
    "Meshes": used_meshes,
    "Pointclouds": lambda: pytorch3d.structures.Pointclouds([POINTS, VERTS], normals=[-POINTS, VERTS]),
    "MeshOptimizer": lambda: stepped(gt.MeshOptimizer(VERTS, FACES, steps=30, edge_length=0.9)),
    "Figure": lambda: gt.samples.Figure(),
    "Model": lambda: Model(2.0),
    "OrderedDict-checkpoint": lambda: Model(2.0).state_dict(),
}


def stretch(corners, length):
    return (corners[0] - corners[1]).norm() - length


def shifted(offset):
    return VERTS + offset[:, None]


def dressed(offset, offsets):
    return shifted(offset) + offsets.unflatten(1, (-1, 3))


def squares(optim_vars, aux_vars):
    return optim_vars[0].tensor.square() - aux_vars[0].tensor


def carried(optim_vars, aux_vars):
    return optim_vars[0].transform_from(aux_vars[0].tensor).tensor


class Solver(torch.nn.Module):
    """A user's model whose layer calls the model's own method, so that its pickle is a circle."""

    def __init__(self, make):
        super().__init__()
        self.register_buffer("rest", 1.1 * VERTS)
        self.layer = make(self.posed)

    def posed(self, offset):
        return self.rest + offset[:, None]


def for_theseus():
    import theseus as th

    ours = gt.theseus

    def free():
        return th.Vector(tensor=(VERTS + 0.1 * torch.randn_like(VERTS)).view(1, -1), name="verts")

    def shift():
        return th.Vector(tensor=0.3 * torch.rand(1, 3), name="shift")

    def pose():
        return th.SE3(name="pose")

    def with_normals(kind, *arguments, **options):
        """Before version 4, `normals` was the name of whichever a cost took first."""
        first = "target_normals" if kind is ours.RigidCloudCost else "point_normals"
        if takes(kind, "normals") or not takes(kind, first):
            options["normals"] = options.pop(first)
        return kind(*arguments, **options)

    def on_a_model(function):
        if takes(ours.ScanMeshCost, "model"):
            return ours.ScanMeshCost([shift()], FACES, POINTS, model=function)
        return ours.ScanMeshCost(ours.MeshModel(function, [shift()]), FACES, POINTS)

    def robust(verts):
        cost = ours.ScanMeshCost(verts, FACES, POINTS)
        return th.RobustCostFunction(cost, th.HuberLoss, th.Variable(-torch.ones(1, 1)))

    def on_a_group():
        cost = ours.ForwardAutoDiffCost([th.SE3.rand(1)], carried, 3, aux_vars=[POINTS[:1]])
        cost.jacobians()  # Finds that it has no forward mode, and remembers that.
        return cost

    def rigid_costs():
        moving, index = pose(), gt.MeshIndex(VERTS, FACES)
        halves = (1.05 * VERTS + 0.03).chunk(2)  # theseus stacks these two costs.
        return [ours.RigidMeshCost(moving, half, index, robust="huber", scale=0.2) for half in halves]

    def mesh_costs():
        verts, edges = free(), gt.mesh_edges(FACES)
        return [
            robust(verts),
            ours.PointMeshCost(verts, gt.MeshIndex(1.2 * VERTS, FACES)),
            ours.LaplacianCost(verts, FACES, VERTS),
            ours.ArapCost(verts, FACES, VERTS),
            ours.LandmarkCost(verts, torch.tensor([0, 4, 7]), VERTS[[0, 4, 7]]),
            ours.ElementCost(verts, edges, stretch, data=[torch.ones(len(edges))]),
        ]

    def model_costs():
        offsets = th.Vector(36, name="offsets")
        model = ours.MeshModel(dressed, [shift()], offsets)
        still = ours.LandmarkCost(offsets, torch.arange(12), 0 * VERTS)
        return [ours.ScanMeshCost(model, FACES, POINTS), ours.LaplacianCost(model, FACES, VERTS), still]

    def layer(costs, sparse=True, solved=False, vectorize=True, mode="unroll"):
        objective = th.Objective()
        for cost in costs():
            objective.add(cost)
        solver = ours.SparseSolver if sparse else th.CholeskyDenseSolver
        options = {"tolerance": 1e-6} if sparse else None
        optimizer = th.LevenbergMarquardt(objective, solver, linear_solver_kwargs=options, max_iterations=2)
        made = th.TheseusLayer(optimizer, vectorize=vectorize)
        if solved:
            learned = objective.aux_vars.items() if mode != "unroll" else ()
            inputs = {name: variable.tensor.clone().requires_grad_() for name, variable in learned}
            made(inputs, {"damping": 10.0, "backward_mode": mode})
        return made

    mesh, cloud, edges = gt.MeshIndex(VERTS, FACES), gt.PointIndex(VERTS), gt.mesh_edges(FACES)
    makers = {
        "RigidMeshCost": lambda: ours.RigidMeshCost(pose(), POINTS, mesh, robust="cauchy", scale=0.3),
        "RigidMeshCost-normals": lambda: with_normals(
            ours.RigidMeshCost, pose(), POINTS, mesh, point_normals=POINTS.roll(1, 1), max_distance=0.8
        ),
        "RigidMeshCost-poses": lambda: ours.RigidMeshCost(pose(), POINTS, mesh, target_pose=th.SE3.rand(1)),
        "RigidCloudCost": lambda: ours.RigidCloudCost(pose(), POINTS, cloud, target=2 * VERTS),
        "RigidCloudCost-plane": lambda: with_normals(
            ours.RigidCloudCost, pose(), POINTS, cloud, target_normals=VERTS
        ),
        "RigidCloudCost-planes": lambda: with_normals(
            ours.RigidCloudCost, pose(), POINTS, cloud,
            target_normals=VERTS, point_normals=POINTS, target_weights=torch.rand(12),
        ),
        "PointMeshCost": lambda: ours.PointMeshCost(POINTS, mesh, weights=torch.rand(7)),
        "PointMeshCost-faces": lambda: ours.PointMeshCost(free(), mesh, faces=FACES),
        "PointMeshCost-normals": lambda: with_normals(
            ours.PointMeshCost, POINTS, mesh, point_normals=POINTS.roll(1, 1), max_angle=80
        ),
        "ScanMeshCost": lambda: with_normals(
            ours.ScanMeshCost, free(), FACES, POINTS, point_normals=POINTS.roll(1, 1), max_distance=1.0
        ),
        "ScanMeshCost-model": lambda: on_a_model(shifted),
        "LaplacianCost": lambda: ours.LaplacianCost(free(), FACES, VERTS, robust="huber", scale=0.1),
        "ArapCost": lambda: ours.ArapCost(free(), FACES, VERTS, weights=torch.rand(12)),
        "ArapCost-fixed": lambda: ours.ArapCost(free(), FACES, VERTS, rotations="fixed"),
        "LandmarkCost": lambda: ours.LandmarkCost(
            free(), torch.tensor([3, -1, 5]), POINTS[:3], cost_weight=2
        ),
        "ElementCost": lambda: ours.ElementCost(free(), edges, stretch, data=[torch.rand(30)]),
        "ElementCost-padded": lambda: ours.ElementCost(
            free(), edges.index_fill(0, torch.tensor(2), -1), stretch, data=[torch.arange(30) % 2]
        ),
        "DepthCost": lambda: ours.DepthCost(free(), FACES, torch.zeros(3), POINTS, torch.rand(7)),
        "SilhouetteCost": lambda: ours.SilhouetteCost(free(), FACES, camera(), torch.rand(4, 5)),
        "ProjectionCost": lambda: ours.ProjectionCost(free(), FACES[0], camera(), POINTS[:3, :2]),
        "CollisionCost": lambda: ours.CollisionCost(free(), FACES, VERTS + 0.9, FACES, margin=0.1),
        "SelfCollisionCost": lambda: ours.SelfCollisionCost(
            torch.cat([VERTS, VERTS + 0.4]), torch.cat([FACES, FACES + 12]), margin=0.05
        ),
        "ForwardAutoDiffCost": lambda: ours.ForwardAutoDiffCost([shift()], squares, 3, aux_vars=[POINTS[:1]]),
        "ForwardAutoDiffCost-group": on_a_group,
        "RobustCostFunction": lambda: robust(free()),
        "MeshModel": lambda: ours.MeshModel(dressed, [shift()], th.Vector(tensor=torch.rand(1, 36))),
        "TheseusLayer-unvectorised": partial(layer, mesh_costs, solved=True, vectorize=False),
        "TheseusLayer-implicit": partial(layer, mesh_costs, solved=True, mode="implicit"),
        "TheseusLayer-dlm": partial(layer, mesh_costs, solved=True, mode="dlm"),
        "Solver": lambda: Solver(lambda posed: layer(lambda: [on_a_model(posed)], solved=True)),
    }  # fmt: skip
    for name, costs, sparse in (
        ("dense", rigid_costs, False),
        ("rigid", rigid_costs, True),
        ("mesh", mesh_costs, True),
        ("model", model_costs, True),
    ):
        makers[f"TheseusLayer-{name}"] = partial(layer, costs, sparse)
        makers[f"TheseusLayer-{name}-solved"] = partial(layer, costs, sparse, True)
        makers[f"Objective-{name}-solved"] = lambda c=costs, s=sparse: layer(c, s, True).objective
    return makers


def made(name, makers):
    """Its name is that of its class, and after a hyphen anything that tells two of a class apart."""
    torch.manual_seed(zlib.crc32(name.encode()))
    return makers[name]()


def values(thing):
    """What a user can get from an object, as plain lists and dicts. This may solve a layer."""
    kind = type(thing).__name__
    if isinstance(thing, torch.Tensor):
        return {"dtype": str(thing.dtype), "values": thing.tolist()}
    if hasattr(thing, "_fields"):
        fields = {field: values(value) for field, value in zip(thing._fields, thing)}
        more = {"sparse": values(thing.sparse().to_dense())} if kind == "DistanceJacobian" else {}
        return fields | more | ({"message": thing.message} if hasattr(thing, "message") else {})
    if isinstance(thing, list | tuple):
        return list(map(values, thing))
    if kind == "OrderedDict":
        model = Model(1.0)
        model.load_state_dict(thing)
        return values(model)
    if kind == "Model":
        return values(thing())
    if kind == "MeshOptimizer":
        return values([(later := stepped(copy.deepcopy(thing))).verts, later.faces])
    if kind == "MeshIndex":
        return values([thing.verts, thing.faces, thing.signed_distance(QUERIES)])
    if kind == "PointIndex":
        return values([thing.points, thing.lengths, thing.knn(QUERIES, 2)])
    if kind == "MeshTopology":
        return values([thing.num_verts, thing.faces, thing.edges, thing.face_edges])
    if kind == "Meshes":
        return values([thing.verts_list(), thing.faces_list(), thing.edges_packed(), thing.verts_padded()])
    if kind == "Pointclouds":
        return values([thing.points_list(), thing.normals_list(), thing.points_padded()])
    if kind == "Figure":
        turns = [torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3), 0.3 * x[None])) for x in VERTS]
        return values(
            [thing.faces[::200], thing(torch.eye(4)[None, :3], *torch.stack(turns)[:, None])[0, ::97]]
        )
    if kind == "MeshModel":
        return values(thing.verts())
    if kind == "Solver":
        return values(thing.layer)
    if kind == "TheseusLayer":
        solution, info = thing(None, {"damping": 1.0})
        return values([list(solution.values()), info.last_err])
    if kind == "Objective":  # With another solver than it had.
        import theseus as th

        error = thing.error()
        return values([error, th.TheseusLayer(th.LevenbergMarquardt(thing, max_iterations=1))])
    if hasattr(thing, "jacobians"):
        jacobians, error = thing.weighted_jacobians_error()
        probed = [jacobian @ torch.arange(jacobian.shape[-1]).sin() for jacobian in jacobians]
        return values({"jacobians": probed, "error": error, "copy": thing.copy().error()})
    return {key: values(value) for key, value in thing.items()} if isinstance(thing, dict) else thing


def record(folder):
    folder.mkdir(parents=True, exist_ok=True)
    makers, rows = RESULTS | OBJECTS | for_theseus(), []
    for name in makers:
        try:
            thing = made(name, makers)
        except (AttributeError, TypeError) as error:
            warnings.warn(f"this release has no {name}: {error}", stacklevel=1)
            continue
        torch.save(thing, folder / f"{name}.pt")
        rows.append(f"{json.dumps(name)}: {json.dumps(values(thing))}")
    (folder / "values.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    importlib.import_module("tests.support.releases").record(
        Path(sys.argv[1])
    )  # So that no pickle names `__main__`.
