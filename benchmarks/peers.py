"""Other libraries, each in the settings that might be its fastest. Names are "library: settings".

A contender builds its structure and answers all queries. Converting its inputs beforehand, and reading
distances from its answer afterwards, is not timed.
"""

import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

THREADS = torch.get_num_threads()


class Contender(NamedTuple):
    name: str
    run: Callable[[], Any]
    distances: Callable[[Any], Any]


@cache
def installed(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"Skipping {name}: {error}")
        return None


def _open3d_scene(verts: Any, faces: Any) -> Any:
    scene = installed("open3d").t.geometry.RaycastingScene(nthreads=THREADS)
    scene.add_triangles(verts, faces)
    return scene


def _fcpw(kind: Any, points: Any, verts: Any, faces: Any) -> Any:
    fcpw = installed("fcpw")
    scene, found = fcpw.scene_3D(), fcpw.interaction_3D_list()
    scene.set_object_count(1)
    scene.set_object_vertices(verts, 0)
    scene.set_object_triangles(faces, 0)
    scene.build(kind, True, False, True)
    scene.find_closest_points(points, np.full(len(points), np.inf, np.float32), found)
    return found


@cache
def _warp_kernel() -> Any:
    wp = installed("warp")
    wp.config.log_level = wp.LOG_WARNING
    wp.init()

    @wp.kernel(enable_backward=False)
    def nearest(mesh: wp.uint64, points: wp.array(dtype=wp.vec3), distances: wp.array(dtype=float)):
        i = wp.tid()
        hit = wp.mesh_query_point_no_sign(mesh, points[i], 1e18)
        distances[i] = wp.length(wp.mesh_eval_position(mesh, hit.face, hit.u, hit.v) - points[i])

    return nearest


def _warp(builder: str, pool: ThreadPoolExecutor, points: Tensor, verts: Tensor, faces: Tensor) -> Tensor:
    kernel, wp = _warp_kernel(), installed("warp")
    mesh = wp.Mesh(wp.from_torch(verts, dtype=wp.vec3), wp.from_torch(faces), bvh_constructor=builder)
    distances = points.new_empty(len(points))

    def launch(part: Tensor, out: Tensor) -> None:
        arrays = [mesh.id, wp.from_torch(part, dtype=wp.vec3), wp.from_torch(out)]
        wp.launch(kernel, len(part), arrays, device=str(points.device))

    parts = 1 if points.is_cuda else THREADS  # One CPU launch has one thread, but releases the GIL.
    launch(points[:1], distances[:1])
    list(pool.map(launch, points.chunk(parts), distances.chunk(parts)))
    return distances


def for_faces(points: Tensor, verts: Tensor, faces: Tensor) -> Iterator[Contender]:
    if installed("warp"):
        for builder in ["lbvh", "sah"] if points.is_cuda else ["median", "sah"]:
            run = partial(_warp, builder, ThreadPoolExecutor(THREADS), points, verts, faces.int().flatten())
            yield Contender(f"Warp: {builder}", run, lambda d: d)
    if installed("pytorch3d") and (points.is_cuda or len(points) * len(faces) < 1e8):
        zero, op = faces.new_zeros(1), installed("pytorch3d.loss.point_mesh_distance").point_face_distance
        # It is wrong on small faces, so its answers are not compared.
        yield Contender(
            "pytorch3d", partial(op, points, zero, verts[faces], zero, len(points)), lambda _: None
        )
    if points.is_cuda:
        return
    p, v, f = points.numpy(), verts.numpy(), faces.numpy()
    if installed("open3d"):
        cells = f.astype(np.uint32)
        yield Contender(
            "Open3D",
            lambda: _open3d_scene(v, cells).compute_closest_points(p, nthreads=THREADS),
            lambda found: np.linalg.norm(found["points"].numpy() - p, axis=1),
        )
    if fcpw := installed("fcpw"):
        columns = [np.asfortranarray(x) for x in (p, v, f.astype(np.int32))]
        for kind in "bvh_longest_axis_center", "bvh_surface_area", "bvh_overlap_surface_area":
            run = partial(_fcpw, getattr(fcpw.aggregate_type, kind), *columns)
            yield Contender(f"FCPW: {kind}", run, lambda found: [x.d for x in found])
    if igl := installed("igl"):
        run = partial(igl.point_mesh_squared_distance, p.astype(float), v.astype(float), f)
        yield Contender("libigl", run, lambda found: np.sqrt(found[0]))


def for_signs(points: Tensor, verts: Tensor, faces: Tensor) -> Iterator[Contender]:
    """Only magnitudes are compared: on an open mesh the libraries define inside differently."""
    p, v, f = points.numpy(), verts.numpy(), faces.numpy()
    if installed("open3d"):
        cells = f.astype(np.uint32)
        yield Contender(
            "Open3D",
            lambda: _open3d_scene(v, cells).compute_signed_distance(p, nthreads=THREADS),
            lambda d: np.abs(d.numpy()),
        )
    if igl := installed("igl"):
        run = partial(
            igl.signed_distance,
            p.astype(float),
            v.astype(float),
            f,
            igl.SIGNED_DISTANCE_TYPE_FAST_WINDING_NUMBER,
        )
        yield Contender("libigl", run, lambda found: np.linalg.norm(found[2] - p, axis=1))


def _nanoflann(leaf: int, queries: Any, points: Any, k: int) -> Any:
    tree = installed("pynanoflann").KDTree(n_neighbors=k, leaf_size=leaf)
    tree.fit(points)
    return tree.kneighbors(queries, n_jobs=THREADS)


def for_neighbors(
    queries: Tensor, points: Tensor, k: int, radius: float | None = None
) -> Iterator[Contender]:
    size, pairs = points.shape[-1], len(queries) * len(points)
    if radius is None and (size > 3 or points.is_cuda):

        def brute() -> Tensor:
            chunks = queries.split(max(1, (2**28 if points.is_cuda else 2**21) // len(points)))
            return torch.cat([torch.cdist(chunk, points).topk(k, largest=False)[0] for chunk in chunks])

        # By a matrix product, whose cancellation is too large in three dimensions for a comparison.
        yield Contender("torch.cdist", brute, lambda d: d if size > 3 else None)
    if radius is None and installed("pytorch3d") and (points.is_cuda or pairs < 1e8):
        run = partial(installed("pytorch3d.ops").knn_points, queries[None], points[None], K=k)
        yield Contender("pytorch3d", run, lambda found: found.dists.sqrt())
    if points.is_cuda or size > 3:
        return
    q, p = queries.numpy(), points.numpy()
    for leaf in 10, 20, 40:
        if pykdtree := installed("pykdtree.kdtree"):
            yield Contender(
                f"pykdtree: leaves of {leaf}",
                lambda leaf=leaf: pykdtree.KDTree(p, leafsize=leaf).query(q, k, distance_upper_bound=radius),
                lambda found: found[0],
            )
        if radius is None and installed("pynanoflann"):
            yield Contender(
                f"nanoflann: leaves of {leaf}", partial(_nanoflann, leaf, q, p, k), lambda found: found[0]
            )
    if spatial := installed("scipy.spatial"):
        q64, p64, options = (
            q.astype(float),
            p.astype(float),
            {"distance_upper_bound": radius or np.inf, "workers": THREADS},
        )
        for tidy in False, True:
            yield Contender(
                f"SciPy: {'balanced' if tidy else 'midpoint'}",
                lambda tidy=tidy: spatial.cKDTree(p64, balanced_tree=tidy, compact_nodes=tidy).query(
                    q64, k, **options
                ),
                lambda found: found[0],
            )
