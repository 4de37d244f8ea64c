"""Accuracy, time and memory of `fit_mesh` and `register` with default settings.

    python benchmarks/fitting.py [MESH]

The mesh, by default the sample dolphin, is scaled to +-1. Error is the symmetric mean surface distance over
the bounding box's diagonal. Times are the best of three warm runs.
"""

import argparse
import math
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import trimesh

import geomtaichi as gt
from fit_scenes import surface_error


def timed(call):
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds[1:])


def report_fit(name, source, target, **options):
    fit, seconds = timed(lambda: gt.fit_mesh(*source, *target, **options))
    print(
        f"{name}: error {surface_error(fit[:2], target):.1e}, {fit.self_intersections} crossing "
        f"pairs, {fit.folded_edges} folded edges, {seconds:.2f} s, {fit.message}"
    )


def twisted(mesh):
    """A subdivided copy, turned about its longest axis by up to 20 degrees each way."""
    verts, faces = map(torch.as_tensor, trimesh.remesh.subdivide(mesh.verts.numpy(), mesh.faces.numpy()))
    axis = torch.eye(3)[verts.amax(0).argmax()]
    turns = rotation(math.radians(20) * (verts @ axis)[:, None] * axis)
    return (turns @ verts[..., None])[..., 0], faces


def rotation(vector):
    return torch.linalg.cross(*torch.broadcast_tensors(torch.eye(3), vector[..., None, :])).matrix_exp()


def half_scan(mesh, turn):
    """5,000 points that `turn` and a shift put back: 3,500 on one half with noise, and 1,500 outliers."""
    points = gt.sample_surface(*mesh, 7000).points
    points = points[(points @ torch.randn(3)).argsort()[:3500]] + 0.002 * torch.randn(3500, 3)
    outliers = 1.2 * mesh.verts.amax(0) * (2 * torch.rand(1500, 3) - 1)
    return torch.cat([points, outliers]) @ turn + 0.05 * torch.randn(3)


def report_register(name, mesh, turns, **options):
    degrees, times = [], []
    for turn in turns:
        scan = half_scan(mesh, turn)
        result, seconds = timed(lambda scan=scan: gt.register(scan, *mesh, **options))
        chord = (result.transform[:3, :3] - turn).norm() / 8**0.5
        degrees.append(math.degrees(2 * chord.clamp(max=1).asin()))
        times.append(seconds)
    print(
        f"{name}: {sum(d < 0.05 for d in degrees)} of {len(degrees)} within 0.05 degrees, "
        f"worst {max(degrees):.3f}, median {sorted(times)[len(times) // 2]:.3f} s"
    )


def report_large(verts, faces):
    """Run in a process of its own, whose peak memory includes Python, torch and Taichi."""
    sphere, start = gt.ico_sphere(7), time.perf_counter()
    fit = gt.fit_mesh(*sphere, verts, faces)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"sphere of {len(sphere.verts):,} vertices: error {surface_error(fit[:2], (verts, faces)):.1e}, "
        f"peak memory {peak / 1e9:.2f} GB, {seconds:.1f} s cold, {fit.message}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mesh", nargs="?", default=gt.samples.path("dolphin"))
    verts, faces = gt.load_mesh(parser.parse_args().mesh, dtype=torch.float64)
    low, high = verts.aminmax(dim=0)
    mesh = gt.Mesh(((2 * verts - low - high) / (high - low).max()).float(), faces)
    torch.manual_seed(0)
    print(f"{len(verts):,} vertices, {len(faces):,} faces, {torch.get_num_threads()} threads", flush=True)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(report_large, *mesh).result()
    report_fit("ico_sphere(4)", gt.ico_sphere(4), mesh)
    report_fit("the same in millimetres", gt.ico_sphere(4), (1000 * mesh.verts, faces))
    report_fit("arap to a twisted copy", mesh, twisted(mesh), regularizer="arap")
    axes = torch.nn.functional.normalize(torch.randn(10, 3), dim=-1)
    report_register("half scan, 30% outliers, 20 degrees off", mesh, rotation(math.radians(20) * axes))
    quaternions = torch.nn.functional.normalize(torch.randn(10, 4), dim=-1)
    turns = rotation(
        2 * quaternions[:, :1].acos() * torch.nn.functional.normalize(quaternions[:, 1:], dim=-1)
    )
    report_register("the same from any orientation, 64 starts", mesh, turns, starts=64)


if __name__ == "__main__":
    main()
