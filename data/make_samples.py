"""Make the sample dolphin, its scan and the scan's pose. Needs SciPy and scikit-image.

The dolphin is the zero set of a smooth union of simple shapes. Marching cubes gives a fine mesh of it;
the dual of a centroidal Voronoi partition of that mesh gives few, well-shaped triangles.
"""

from functools import cache
from pathlib import Path

import numpy as np
import trimesh
from scipy import ndimage, sparse
from scipy.interpolate import CubicSpline
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.transform import Rotation
from skimage.measure import marching_cubes

HERE = Path(__file__).parent
VERTICES = 4000
GRID_LOW, GRID_HIGH, GRID_STEP = np.array([-1.25, -0.4, -0.45]), np.array([1.1, 0.4, 0.48]), 0.005
SCAN_POINTS = 5000
SCAN_NOISE = 0.002
SCANNER = np.array([0.35, -1.0, 0.45])  # The direction from the dolphin to the scanner.
SCAN_TURN = np.radians(18) * np.array([2, -2, 1]) / 3
SCAN_SHIFT = np.array([0.08, -0.06, 0.1])

# The shapes describe a straight dolphin, nose towards +x, which `dolphin` bends round a circle.
BEND_RADIUS = 1.6
# Elliptic sections of the body: x, height of the centre, half width, half height.
BODY = np.array(
    [
        (-0.96, 0.000, 0.020, 0.016),
        (-0.85, 0.000, 0.035, 0.040),
        (-0.70, 0.000, 0.047, 0.070),
        (-0.50, 0.000, 0.080, 0.114),
        (-0.25, -0.002, 0.134, 0.166),
        (0.05, -0.004, 0.180, 0.200),
        (0.30, -0.002, 0.186, 0.202),
        (0.55, 0.002, 0.158, 0.172),
        (0.72, 0.004, 0.122, 0.132),
        (0.86, -0.010, 0.066, 0.066),
    ]
)
FIN_EDGE = 0.015  # The least radius of a fin's edge.
# Sections of a fin from root to tip: distance along the span, x of the centre, half chord, half thickness.
DORSAL = [(0, 0.04, 0.19, 0.040), (0.08, -0.01, 0.118, 0.030), (0.16, -0.075, 0.075, 0.027),
          (0.225, -0.165, 0.026, 0.022)]  # fmt: skip
FLIPPER = [(0, 0.47, 0.066, 0.032), (0.11, 0.43, 0.076, 0.028), (0.21, 0.36, 0.056, 0.026),
           (0.29, 0.265, 0.026, 0.022)]  # fmt: skip
FLUKE = [(0, -0.915, 0.070, 0.028), (0.08, -0.960, 0.092, 0.027), (0.19, -1.015, 0.066, 0.026),
         (0.295, -1.10, 0.026, 0.022)]  # fmt: skip


def ellipsoid(offsets, radii):
    """Roughly the signed distance from an ellipsoid at the origin; both arguments list x, y and z."""
    level = np.sqrt(sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii)))
    derivative = np.sqrt(sum((offset / radius**2) ** 2 for offset, radius in zip(offsets, radii)))
    return (level - 1) * (level + 1e-12) / (derivative + 1e-12)


def union(a, b, blend):
    return np.minimum(a, b) - blend / 6 * np.maximum(1 - abs(a - b) / blend, 0) ** 3


def body(x, y, z):
    along = x.clip(BODY[0, 0], BODY[-1, 0])
    centre, width, height = CubicSpline(BODY[:, 0], BODY[:, 1:])(along).T
    return ellipsoid((x - along, y, z - centre), (height / 2, width, height))


def fin(x, span, across, sections):
    """Ellipsoids swept along the span, which leaves every edge round."""
    table = np.array(sections)
    result = np.full(len(x), 0.2)
    near = (abs(across) < 0.2) & (span > -0.2) & (abs(x - table[:, 1].mean()) < 0.45)
    x, span, across = x[near], span[near], across[near]
    spans = np.linspace(0, table[-1, 0], 90)
    parts = [
        ellipsoid(
            (x - centre, span - at, across),
            (chord - FIN_EDGE, thickness - FIN_EDGE / 2, thickness - FIN_EDGE),
        )
        for at, (centre, chord, thickness) in zip(spans, CubicSpline(table[:, 0], table[:, 1:])(spans))
    ]
    result[near] = (np.min(parts, axis=0) - FIN_EDGE).clip(max=0.2)
    return result


def dolphin(points):
    """Negative inside the dolphin, and close to the distance near its surface."""
    x, y, z = points[:, 0], abs(points[:, 1]), points[:, 2] + BEND_RADIUS
    x, z = BEND_RADIUS * np.arctan2(x, z), np.hypot(x, z) - BEND_RADIUS
    z -= 0.05 * np.logaddexp(0, -(x + 0.8) / 0.09)  # The tail lifts again.
    melon = ellipsoid((x - 0.78, y, z - 0.022), (0.13, 0.088, 0.088))
    beak = ellipsoid((x - 0.90, y, z + 0.040 - 0.12 * (x - 0.9)), (0.15, 0.050, 0.041))
    shape = union(union(body(x, y, z), melon, 0.04), beak, 0.04)
    shape = union(shape, fin(x, z - 0.175, y, DORSAL), 0.05)
    out, down = y - 0.11, -0.10 - z
    shape = union(shape, fin(x, 0.76 * out + 0.65 * down, 0.65 * out - 0.76 * down, FLIPPER), 0.04)
    return union(shape, fin(x, np.hypot(y, 0.012) - 0.012, z, FLUKE), 0.03)


@cache
def grid_values():
    """The dolphin on a grid, blurred to smooth the seams between its shapes."""
    grid = np.stack(np.meshgrid(*map(np.arange, GRID_LOW, GRID_HIGH, [GRID_STEP] * 3), indexing="ij"), -1)
    # Only cells near the surface need their own value.
    coarse = grid[::4, ::4, ::4]
    values = dolphin(coarse.reshape(-1, 3)).reshape(coarse.shape[:3])
    values = values[np.ix_(*(np.arange(size) // 4 for size in grid.shape[:3]))]
    near = abs(values) < 12 * GRID_STEP
    values[near] = dolphin(grid[near])
    return ndimage.gaussian_filter(values.clip(-0.03, 0.03), 1.2)


def field(points):
    cells = (points - GRID_LOW).T / GRID_STEP
    return ndimage.map_coordinates(grid_values(), cells, prefilter=False, mode="nearest")


def gradient(points, step=1e-3):
    return np.stack([field(points + h) - field(points - h) for h in step * np.eye(3)], 1) / (2 * step)


def project(points):
    """Newton steps onto the surface."""
    for _ in range(3):
        derivative = gradient(points)
        points = points - derivative * (field(points) / (derivative**2).sum(1))[:, None]
    return points


def fine_mesh():
    verts, faces, _, _ = marching_cubes(grid_values(), 0.0)
    return trimesh.Trimesh(GRID_LOW + GRID_STEP * verts, faces, process=False)


def edge_scale(mesh):
    """The relative edge length wanted at each vertex: short where the surface bends."""
    normals, (a, b) = trimesh.unitize(gradient(mesh.vertices)), mesh.edges.T
    turn = np.bincount(a, ((normals[a] - normals[b]) ** 2).sum(1))
    length = np.bincount(a, ((mesh.vertices[a] - mesh.vertices[b]) ** 2).sum(1))
    scale = np.sqrt(turn / length).clip(5, 60) ** -0.5
    neighbours = sparse.csr_array((np.ones(len(a)), (a, b)))
    for _ in range(40):
        scale = neighbours @ scale / neighbours.sum(1)
    return scale


def remesh(mesh, rng):
    """Lloyd's algorithm along the surface. Each fine face where three cells meet becomes a triangle."""
    verts, (a, b), scale = np.array(mesh.vertices), mesh.edges.T, edge_scale(mesh)
    area = np.bincount(mesh.faces.ravel(), mesh.area_faces.repeat(3))
    graph = sparse.csr_array((np.linalg.norm(verts[a] - verts[b], axis=1) / scale[a] + 1e-9, (a, b)))
    share, weight = area / scale**2, area / scale**4
    seeds = np.sort(rng.choice(len(verts), VERTICES, replace=False, p=share / share.sum()))
    for _ in range(60):
        _, _, nearest = dijkstra(graph, indices=seeds, return_predecessors=True, min_only=True)
        cell = np.searchsorted(seeds, nearest)
        members = sparse.csr_array((weight, (cell, np.arange(len(verts)))))
        centres = members @ verts / members.sum(1)[:, None]
        order = np.lexsort((np.linalg.norm(verts - centres[cell], axis=1), cell))
        middles = order[np.searchsorted(cell[order], np.arange(VERTICES))]
        seeds = np.sort(middles)
    faces = cell[mesh.faces]
    faces = faces[(faces != np.roll(faces, 1, 1)).all(1)]
    return trimesh.Trimesh(verts[middles], faces, process=False), scale[middles]


def flip_edges(mesh):
    """The faces after flipping edges that are not Delaunay, at most one at each vertex."""
    faces, touched = np.array(mesh.faces), set()
    edges = set(map(tuple, mesh.edges.tolist()))
    pairs, opposite = mesh.face_adjacency, mesh.face_adjacency_unshared
    angles = mesh.face_angles[pairs][faces[pairs] == opposite[:, :, None]].reshape(-1, 2).sum(1)
    for i in np.flatnonzero(angles > np.pi):
        (first, second), (c, d) = pairs[i], opposite[i]
        _, a, b = np.roll(faces[first], -np.argmax(faces[first] == c))
        if (c, d) not in edges and touched.isdisjoint((a, b, c, d)):
            faces[first], faces[second] = (c, a, d), (c, d, b)
            touched.update((a, b, c, d))
    return faces


def relax(mesh, scale):
    """Slide each vertex towards the centre of its faces, and keep the triangulation Delaunay."""
    for _ in range(60):
        weights = (
            mesh.faces_sparse.tocsr() * 1.0 @ sparse.diags(mesh.area_faces / scale[mesh.faces].mean(1) ** 2)
        )
        move = weights @ mesh.triangles_center / np.asarray(weights.sum(1)) - mesh.vertices
        normals = trimesh.unitize(gradient(mesh.vertices))
        move -= normals * (move * normals).sum(1, keepdims=True)
        mesh = trimesh.Trimesh(project(mesh.vertices + move), mesh.faces, process=False)
        mesh = trimesh.Trimesh(mesh.vertices, flip_edges(mesh), process=False)
    return mesh


def scan(mesh, rng):
    """Points on the mesh that the scanner can see."""
    ray = trimesh.unitize(SCANNER)
    points, face = trimesh.sample.sample_surface(mesh, 4 * SCAN_POINTS, seed=int(rng.integers(2**31)))
    points = points[mesh.face_normals[face] @ ray > 0.1]
    hidden = np.any([field(points + t * ray) < 0 for t in np.arange(0.03, 0.6, 0.01)], axis=0)
    return points[~hidden][:SCAN_POINTS]


def main():
    rng = np.random.default_rng(0)
    mesh = relax(*remesh(fine_mesh(), rng))
    assert mesh.is_volume and mesh.euler_number == 2, "the remeshing changed the topology"
    points = scan(mesh, rng)

    centre, size = mesh.bounds.mean(0), mesh.extents.max() / 2
    mesh = trimesh.Trimesh((mesh.vertices - centre) / size, mesh.faces, process=False)
    points = (points - centre) / size + rng.normal(0, SCAN_NOISE, points.shape)
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(SCAN_TURN).as_matrix(), SCAN_SHIFT

    mesh.export(HERE / "dolphin.ply")
    trimesh.PointCloud(trimesh.transform_points(points, np.linalg.inv(pose))).export(
        HERE / "dolphin_scan.ply"
    )
    np.savetxt(HERE / "dolphin_scan_pose.txt", pose, fmt="%.17g")


if __name__ == "__main__":
    main()
