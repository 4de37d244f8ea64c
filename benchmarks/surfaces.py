"""Race the surface ops against whichever of VTK, gpytoolbox, fast-simplification and Open3D are installed.

python benchmarks/surfaces.py stanford-bunny.obj spot.obj
"""

import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import trimesh

import geomtaichi as gt
from timing import ms, race, table


def flying_edges(field: torch.Tensor):
    from vtkmodules.util.numpy_support import numpy_to_vtk
    from vtkmodules.vtkCommonCore import vtkSMPTools
    from vtkmodules.vtkCommonDataModel import vtkImageData
    from vtkmodules.vtkFiltersCore import vtkFlyingEdges3D

    vtkSMPTools.SetBackend("STDThread")
    vtkSMPTools.Initialize(torch.get_num_threads())
    image, contour = vtkImageData(), vtkFlyingEdges3D(compute_normals=False, compute_scalars=False)
    image.SetDimensions(field.shape[::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(field.numpy().ravel()))
    contour.SetInputData(image)
    contour.SetValue(0, 0)
    contour.Update()


def botsch(mesh: gt.Mesh, edge: float):
    import gpytoolbox

    gpytoolbox.remesh_botsch(mesh.verts.double().numpy(), mesh.faces.int().numpy(), 5, edge, True)


def tangent_planes(points: torch.Tensor, normals: torch.Tensor) -> torch.Tensor:
    import open3d

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points.double().numpy()))
    cloud.normals = open3d.utility.Vector3dVector(normals.double().numpy())
    cloud.orient_normals_consistent_tangent_plane(16)
    return torch.tensor(np.asarray(cloud.normals))


def row(case: str, ours, peer: str, theirs, quality: str = "") -> list[object]:
    times = race({"ours": ours} | ({peer: theirs} if find_spec(peer) else {}), rounds=3)
    against = (
        [f"{peer}, {ms(times[peer])}", f"{times[peer] / times['ours']:.1f}"] if peer in times else ["", ""]
    )
    return [case, ms(times["ours"]), *against, quality]


def rows(name: str, mesh: gt.Mesh):
    low, high = mesh.verts.aminmax(dim=0)
    axes = [torch.linspace(a - 0.05 * (b - a), b + 0.05 * (b - a), 64) for a, b in zip(low, high)]
    coarse = gt.signed_distance(torch.cartesian_prod(*axes), *mesh).view(1, 1, 64, 64, 64)
    field = torch.nn.functional.interpolate(coarse, 256, mode="trilinear")[0, 0]
    yield row(
        f"`isosurface`, {name}", lambda: gt.isosurface(field), "vtkmodules", lambda: flying_edges(field)
    )

    for count in 40_000, 400_000:
        edge = (trimesh.Trimesh(*mesh).area / count / 0.433) ** 0.5
        new = gt.remesh(*mesh, edge)[:2]
        angles = np.degrees(trimesh.Trimesh(*new, process=False).face_angles.min(1))
        away = gt.point_face_distance(gt.sample_surface(*new, 50_000).points, *mesh).mean() / edge
        quality = f"{angles.mean():.1f}°, {(angles < 30).mean():.2%} under 30°, {away:.1%} of an edge away"
        peer = "gpytoolbox" if count < 100_000 else "none"
        yield row(
            f"`remesh`, {name}, to {len(new[1]):,} faces",
            lambda edge=edge: gt.remesh(*mesh, edge), peer, lambda edge=edge: botsch(mesh, edge), quality,
        )  # fmt: skip

    drawn = gt.sample_surface(*mesh, 50_000)
    cloud, true = (drawn.points, gt.estimate_normals(drawn.points)), gt.face_normals(*mesh)[drawn.face]
    wrong = ((gt.orient_normals(*cloud) * true).sum(1) < 0).float().mean()
    ours, theirs = lambda: gt.orient_normals(*cloud), lambda: tangent_planes(*cloud)
    yield row(f"`orient_normals`, {name}", ours, "open3d", theirs, f"{wrong:.2%} wrong")


def screened_poisson(points: torch.Tensor) -> gt.Mesh:
    import open3d

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points.double().numpy()))
    cloud.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(16))
    cloud.orient_normals_consistent_tangent_plane(16)
    return gt.as_mesh(open3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, depth=8)[0])


def simplified(mesh: gt.Mesh, count: int) -> gt.Mesh:
    import fast_simplification

    verts, faces = fast_simplification.simplify(mesh.verts.numpy(), mesh.faces.numpy(), target_count=count)
    return gt.Mesh(torch.tensor(verts), torch.tensor(faces))


def scan_of(mesh: gt.Mesh, count: int) -> torch.Tensor:
    points = gt.sample_surface(*mesh, count).points
    points = points[gt.knn(points, points[:6]).distance[:, 0] > 0.03]
    return points + 0.0015 * torch.randn_like(points)


def rebuilt(name: str, mesh: gt.Mesh):
    """The mesh is scaled to a diagonal of one."""
    low, high = mesh.verts[mesh.faces.flatten()].aminmax(dim=0)
    mesh = gt.Mesh((mesh.verts - low) / (high - low).norm(), mesh.faces)

    def scored(case, ours, peer="none", theirs=None, truth=mesh):
        errors = [
            f"{gt.compare(run(), truth).chamfer_l1:.1e}"
            for run in [ours, theirs][: 1 + bool(find_spec(peer))]
        ]
        return row(f"{case}, {name}", ours, peer, theirs, "error " + " against ".join(errors))

    scan, dense = scan_of(mesh, 30_000), scan_of(mesh, 300_000)
    yield scored(
        "`reconstruct`, 30,000 points", lambda: gt.reconstruct(scan), "open3d", lambda: screened_poisson(scan)
    )
    yield scored("`reconstruct`, 300,000 points", lambda: gt.reconstruct(dense))
    yield scored("`reconstruct`, the mesh to 24,000 faces", lambda: gt.reconstruct(mesh, num_faces=24_000))
    for count in 100_000, 1_000_000:
        fine = gt.Mesh(*gt.remesh(*mesh, (trimesh.Trimesh(*mesh).area / count / 0.433) ** 0.5, steps=2)[:2])
        ours, theirs = partial(gt.decimate, *fine, count // 20), partial(simplified, fine, count // 20)
        yield scored(
            f"`decimate`, {len(fine.faces):,} faces to a twentieth", ours, "fast_simplification", theirs, fine
        )


def growth(mesh: gt.Mesh) -> str:
    """The ops that have no peer here, at two sizes."""
    times = []
    for count in 100_000, 1_000_000:
        edge = float(trimesh.Trimesh(*mesh).area / count / 0.433) ** 0.5
        verts, faces = gt.remesh(*mesh, edge, steps=1)[:2]
        points, face, barycentric = gt.sample_surface(verts, faces, count)
        soup = verts[faces].flatten(0, 1), torch.arange(faces.numel()).view(-1, 3)
        calls = {
            "`poisson_field`": partial(gt.poisson_field, points, gt.face_normals(verts, faces)[face]),
            "`components`": partial(gt.components, verts, faces),
            "`weld` of a soup, with a tolerance": partial(gt.weld, *soup, tolerance=edge / 10),
            "`interpolate`": partial(gt.interpolate, verts, faces, face, barycentric),
        }
        times.append(race(calls, rounds=3))
    lines = [[name, *(ms(each[name]) for each in times)] for name in times[0]]
    return table(["Faces or points", "100,000, ms", "1,000,000, ms"], lines)


if __name__ == "__main__":
    torch.manual_seed(0)
    meshes = {Path(path).stem: gt.load_mesh(path, dtype=torch.float32) for path in sys.argv[1:]}
    found = [line for item in meshes.items() for part in (rebuilt, rows) for line in part(*item)]
    print(table(["Case", "Ours, ms", "Peer, ms", "Gain", "Quality"], found))
    print(f"\n{growth([*meshes.values()][-1])}")
