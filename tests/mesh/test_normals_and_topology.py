import itertools

import pytest
import torch
import trimesh
from torch.func import jacfwd, jacrev, vmap
from torch.testing import assert_close

from geomtaichi.autograd.functions.rotations import best_rotation
from geomtaichi.mesh.normals import face_normals, vertex_normals
from geomtaichi.mesh.primitives import ico_sphere
from geomtaichi.mesh.topology import MeshTopology, mesh_edges

NORMALS = [face_normals, vertex_normals, lambda v, f: vertex_normals(v, f, weighting="angle")]


def bumpy(level=1):
    verts, faces = ico_sphere(level, dtype=torch.float64)
    return verts + 0.05 * torch.randn_like(verts), faces


def test_normals_match_trimesh():
    verts, faces = bumpy()
    mesh = trimesh.Trimesh(verts.numpy(), faces.numpy(), process=False)
    assert_close(face_normals(verts, faces), torch.tensor(mesh.face_normals))
    assert_close(vertex_normals(verts, faces, weighting="angle"), torch.tensor(mesh.vertex_normals))
    scaled = torch.tensor(mesh.triangles_cross)
    summed = torch.stack([scaled[(faces == i).any(1)].sum(0) for i in range(len(verts))])
    assert_close(vertex_normals(verts, faces), summed / summed.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("normals", NORMALS)
@pytest.mark.parametrize("scale", [2.0**-40, 2.0**-20, 2.0**20, 2.0**40])
def test_normals_and_their_gradients_do_not_depend_on_scale(normals, scale):
    verts, faces = bumpy(0)
    verts = verts.float()
    assert torch.equal(normals(verts * scale, faces), normals(verts, faces))
    assert torch.equal(jacrev(normals)(verts * scale, faces) * scale, jacrev(normals)(verts, faces))


@pytest.mark.parametrize("normals", NORMALS)
def test_normals_pass_gradcheck(normals):
    verts, faces = bumpy(0)
    assert torch.autograd.gradcheck(normals, (verts.requires_grad_(), faces), check_forward_ad=True)


@pytest.mark.parametrize("normals", NORMALS)
def test_collapsed_padding_and_unused_rows_have_zero_normals(normals):
    verts = torch.tensor([[torch.nan] * 3, [0, 0, 0], [1, 0, 0], [0, 1, 0], [0.1, 0.7, 0.3]])
    faces = torch.tensor([[1, 2, 3], [2, 4, 4], [-1, -1, -1]])
    up = [1, 0, 0] if normals is face_normals else [0, 1, 1, 1, 0]
    assert normals(verts, faces).tolist() == [[0, 0, z] for z in up]
    assert jacrev(normals)(verts, faces).isfinite().all()


@pytest.mark.parametrize("normals", NORMALS)
def test_normals_broadcast(normals):
    verts, faces = bumpy(0)
    verts, faces = torch.stack([verts, verts.flip(1)]), torch.stack([faces, faces.flip(1), faces.flip(0)])
    expected = torch.stack([torch.stack([normals(v, f) for f in faces]) for v in verts])
    assert_close(normals(verts[:, None], faces.short()), expected)
    assert_close(vmap(normals, (None, 0))(verts[0], faces), expected[0])


def test_edges_are_the_sorted_unique_pairs():
    faces = torch.randint(9, (3, 20, 3))
    faces[1, 4:] = faces[2] = -1
    topology = MeshTopology(faces, 9)
    assert torch.equal(mesh_edges(faces), topology.edges)
    assert (topology.edges[0] >= 0).all()
    for rows, edges, face_edges in zip(faces.tolist(), topology.edges.tolist(), topology.face_edges.tolist()):
        pairs = {pair for row in rows for pair in itertools.combinations(sorted(set(row)), 2)}
        assert edges == sorted(map(list, pairs)) + [[-1, -1]] * (len(edges) - len(pairs))
        for row, opposite in zip(rows, face_edges):
            for corner, edge in enumerate(opposite):
                ends = sorted(row[:corner] + row[corner + 1 :])
                assert edge == -1 if ends[0] == ends[1] else edges[edge] == ends


def test_edges_of_no_faces_and_of_huge_indices():
    assert mesh_edges(torch.zeros(0, 3, dtype=torch.int32)).shape == (0, 2)
    top = 2**31 - 1
    assert mesh_edges(torch.tensor([[top, 0, top - 1]])).tolist() == [[0, top - 1], [0, top], [top - 1, top]]


def test_bad_meshes_are_refused():
    verts, faces = ico_sphere(0)
    with pytest.raises(ValueError, match=r"faces must lie in \[0, 10\]"):
        face_normals(verts[:11], faces)
    with pytest.raises(ValueError, match=r"faces must lie in \[0, 10\]"):
        MeshTopology(faces, 11)
    with pytest.raises(TypeError, match="faces must have an integer dtype"):
        mesh_edges(faces.float())
    with pytest.raises(ValueError, match="weighting must be one of"):
        vertex_normals(verts, faces, weighting="mean")


def rotation_by_svd(matrix):
    u, _, vh = torch.linalg.svd(matrix)
    return torch.cat([u[..., :2], u[..., 2:] * torch.det(u @ vh)[..., None, None]], -1) @ vh


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "spectrum", [(3, 2, 1), (1, 1, 1), (2, 1, 0), (3, 2, -1), (1, 0, 0), (1, 1, -1), (0, 0, 0)]
)
def test_best_rotation_is_a_rotation_as_good_as_the_svds(dtype, spectrum):
    u, v = rotation_by_svd(torch.randn(2, 500, 3, 3, dtype=torch.float64))
    matrix = u * torch.tensor(spectrum) @ v
    rotation = best_rotation(matrix.to(dtype) * 1e-20).double()
    close = {"rtol": 0, "atol": 30 * torch.finfo(dtype).eps * max(1, *spectrum)}
    assert_close(rotation @ rotation.mT, torch.eye(3).double().expand_as(u), **close)
    assert (torch.det(rotation) > 0).all()
    assert_close((rotation * matrix).sum((1, 2)), torch.full((500,), sum(spectrum)).double(), **close)
    if spectrum[1] + spectrum[2] > 0:
        assert_close(rotation, u @ v, **close)


@pytest.mark.parametrize("spectrum", [(1.0, 1, 1), (1.0, 1, 0), (3.0, 2, -1)])
def test_best_rotation_has_right_derivatives_where_the_svd_has_none(spectrum):
    matrix = torch.tensor(spectrum).diag().double().requires_grad_()
    assert torch.autograd.gradcheck(best_rotation, matrix, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(best_rotation, matrix, check_fwd_over_rev=True)
    second = [outer(inner(best_rotation))(matrix) for outer in (jacrev, jacfwd) for inner in (jacrev, jacfwd)]
    for other in second[1:]:
        assert_close(other, second[0])
