"""Race isosurface, remesh and orient_normals against whichever of VTK, gpytoolbox and Open3D are installed.

python benchmarks/surfaces.py stanford-bunny.obj spot.obj
"""

import sys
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
    times = race({"ours": ours} | ({peer: theirs} if find_spec(peer) else {}), rounds=7)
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

    for count in 40_000, 1_000_000:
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


if __name__ == "__main__":
    torch.manual_seed(0)
    found = [
        r for path in sys.argv[1:] for r in rows(Path(path).stem, gt.load_mesh(path, dtype=torch.float32))
    ]
    print(table(["Case", "Ours, ms", "Peer, ms", "Gain", "Quality"], found))
