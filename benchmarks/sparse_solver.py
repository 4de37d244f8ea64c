"""Whole meshes and skinned models in theseus: `SparseSolver` against theseus's own ways.

    python benchmarks/sparse_solver.py [MESH] [--skip-dense]

A sphere is fitted to the mesh, by default the sample dolphin, in float32: its vertices to the mesh, twice as
many samples of the mesh to it, and a Laplacian. A step is one of Levenberg-Marquardt in a TheseusLayer, with
its searches and theseus's own work. The Laplacian's weight is 5. A finer sphere needs a larger one to bend
alike, which makes a harder system and has a row of its own. The dense solver needs about 3 GB.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

import geomtaichi as gt
from timing import ms, once, table

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # theseus lists its optional solvers that are missing.
    import theseus as th

    from geomtaichi.theseus import (
        ForwardAutoDiffCost,
        LaplacianCost,
        MeshModel,
        PointMeshCost,
        RigidCloudCost,
        ScanMeshCost,
        SparseSolver,
    )

STEPS = 10


def layer_for(costs, solver, steps):
    objective = th.Objective()
    for cost in costs:
        objective.add(cost)
    tolerances = {"abs_err_tolerance": 0, "rel_err_tolerance": 0}
    return th.TheseusLayer(th.LevenbergMarquardt(objective, solver, max_iterations=steps, **tolerances))


def sphere_fit(mesh, level, solver=SparseSolver, steps=STEPS, stiffness=5):
    """A layer and its inputs."""
    torch.manual_seed(0)
    sphere, faces = gt.ico_sphere(level)
    scan = gt.sample_surface(*mesh, 2 * len(sphere)).points
    rest = scan.mean(0) + 3**0.5 * scan.std(0) * sphere
    verts = th.Vector(tensor=rest.view(1, -1), name="verts")
    costs = [
        PointMeshCost(verts, gt.MeshIndex(*mesh)),
        ScanMeshCost(verts, faces, th.Variable(scan[None], name="scan")),
        LaplacianCost(verts, faces, rest, cost_weight=stiffness),
    ]
    return layer_for(costs, solver, steps), {"verts": verts.tensor, "scan": scan[None]}


def median(function, runs):
    return statistics.median(once(function) for _ in range(runs))


@torch.no_grad()
def step_time(mesh, level, runs, stiffness=5):
    """Seconds for a step, and the iterations of its solve."""
    layer, inputs = sphere_fit(mesh, level, stiffness=stiffness)
    layer(inputs)  # Compiles, and builds the coarse levels.
    return median(lambda: layer(inputs), runs) / STEPS, statistics.mean(
        layer.optimizer.linear_solver.iterations
    )


@torch.no_grad()
def dense_step_time(mesh):
    """One linearisation and one solve, and nothing else."""
    layer, inputs = sphere_fit(mesh, 4, th.CholeskyDenseSolver)
    layer.objective.disable_vectorization()  # It would make the Jacobians in `update`, outside the timing.
    layer.objective.update(inputs)
    solver = layer.optimizer.linear_solver
    return once(lambda: (solver.linearization.linearize(), solver.solve(1e-3, False)))


def backward_time(mesh):
    layer, inputs = sphere_fit(mesh, 4)
    inputs["scan"].requires_grad_()
    losses = (layer(inputs, {"backward_mode": "implicit"})[0]["verts"].square().sum() for _ in range(6))
    return statistics.median([once(loss.backward) for loss in losses][1:])


@torch.no_grad()
def peak_memory(mesh):
    """Run in a process of its own, whose peak includes Python, torch, Taichi and theseus."""
    layer, inputs = sphere_fit(mesh, 7, steps=3)
    layer(inputs)
    return peak()


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@torch.no_grad()
def model_memory():
    """A pose, 78 blend shapes and an offset for each vertex, fitted to 100,000 points."""
    rest, faces = gt.subdivide(*gt.subdivide(*gt.samples.dolphin()))
    shapes = 0.01 * (rest @ (3 * torch.randn(78, 3, 3))).sin().flatten(1)

    def posed(pose, amounts, offsets):
        return (rest + (amounts @ shapes + offsets).view(-1, *rest.shape)) @ pose[..., :3].mT + pose[
            :, None, :, 3
        ]

    model = MeshModel(posed, [th.SE3(), th.Vector(78)], th.Vector(rest.numel()))
    scan = gt.sample_surface(1.02 * rest, faces, 100_000).points
    layer_for([ScanMeshCost(model, faces, scan), LaplacianCost(model.offsets, faces)], SparseSolver, 2)(
        None, {"damping": 0.1}
    )
    return peak()


@torch.no_grad()
def rigid_times(mesh):
    """A step point to plane, and one plane to plane."""
    scan, cloud = (gt.sample_surface(*mesh, 10_000).points for _ in range(2))
    start, normals = th.SE3.exp_map(torch.full((1, 6), 0.02)).tensor, gt.estimate_normals(cloud)
    for own in None, gt.estimate_normals(scan):
        cost = RigidCloudCost(
            th.SE3(name="pose"), scan, gt.PointIndex(cloud), target_normals=normals, point_normals=own
        )
        yield median(partial(layer_for([cost], SparseSolver, STEPS), {"pose": start}), 9) / STEPS


@torch.no_grad()
def figure_times():
    torch.manual_seed(0)
    figure = gt.samples.Figure()
    turns = th.SO3.exp_map(0.15 * torch.randn(12, 3)).tensor.split(1)
    posed = figure(torch.eye(3, 4)[None], *turns)[0], figure.faces
    scan = gt.sample_surface(*posed, 12_000).points
    scan = scan[gt.visible(scan, torch.tensor([0, -9.0, 0]), *posed)][:3000]
    variables = [th.SE3(name="root"), *(th.SO3(name=f"joint{joint}") for joint in range(12))]
    start = {variable.name: variable.tensor for variable in variables}

    def error(optim_vars, aux_vars):
        return gt.point_face_distance(scan, figure(*(v.tensor for v in optim_vars)), figure.faces)

    layers = [
        layer_for([ScanMeshCost(MeshModel(figure, variables), figure.faces, scan)], SparseSolver, 20),
        layer_for([ForwardAutoDiffCost(variables, error, len(scan))], th.CholeskyDenseSolver, 20),
    ]
    times = [[once(lambda layer=layer: layer(start, {"damping": 0.1})) for layer in layers] for _ in range(4)]
    return map(statistics.median, zip(*times[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mesh", nargs="?", default=gt.samples.path("dolphin"))
    parser.add_argument("--skip-dense", action="store_true")
    args = parser.parse_args()
    verts, faces = gt.load_mesh(args.mesh, dtype=torch.float64)
    low, high = verts.aminmax(dim=0)
    mesh = gt.Mesh(((2 * verts - low - high) / (high - low).max()).float(), faces)

    # First, since a child's peak starts from its parent's.
    peaks = []
    for measure in partial(peak_memory, mesh), model_memory:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(f"{pool.submit(measure).result() / 1e9:.2f} GB")
    plane, planes = rigid_times(mesh)
    small, few = step_time(mesh, 4, 7)
    large = [step_time(mesh, 6, 2, stiffness) for stiffness in (5, 80)]
    backward, (ours, theirs) = backward_time(mesh), figure_times()
    rows = [
        ["A step at 2,562 vertices", f"{ms(small)} ms, {few:.0f} iterations", ""],
        *(
            [name, f"{ms(seconds)} ms, {count:.0f} iterations", f"{seconds / small:.1f} times the first row"]
            for name, (seconds, count) in zip(["At 40,962 vertices", "With 16 times the weight too"], large)
        ),
        ["Peak memory at 163,842 vertices", peaks[0], ""],
        ["With a model of 84 parameters and offsets at 63,970 vertices", peaks[1], ""],
        [
            "A step of generalised ICP, 10,000 points",
            f"{ms(planes)} ms",
            f"{planes / plane:.1f} point-to-plane steps",
        ],
        ["Implicit backward at 2,562 vertices", f"{ms(backward)} ms", f"{backward / small:.1f} steps"],
        [
            "A figure of 42 parameters to 3,000 points, 20 steps",
            f"{ms(ours)} ms",
            f"{theirs / ours:.1f} times faster than `ForwardAutoDiffCost` ({ms(theirs)} ms)",
        ],
    ]
    if not args.skip_dense:
        dense = dense_step_time(mesh)
        rows[0][2] = f"{dense / small:,.0f} times faster than `CholeskyDenseSolver` ({dense:.1f} s)"
    print(f"{len(faces):,} faces, {torch.get_num_threads()} threads\n")
    print(table(["Work", "Measured", "Compared"], rows))


if __name__ == "__main__":
    main()
