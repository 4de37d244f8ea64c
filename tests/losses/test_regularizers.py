import itertools
from functools import partial

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from geomtaichi.losses.regularizers import arap_loss, edge_loss, laplacian_loss, normal_consistency_loss
from geomtaichi.mesh.primitives import ico_sphere
from geomtaichi.mesh.topology import MeshTopology, mesh_edges


def arap(verts, faces, **options):
    """Against a stretched copy, so that every loss here takes the same arguments."""
    return arap_loss(verts, verts.roll(1, -1) * verts.new_tensor([1.0, 1.25, 0.75]), faces, **options)


# Each loss, and the power of the mesh's scale that it grows with.
LOSSES = {
    "edge": (edge_loss, 2),
    "laplacian": (laplacian_loss, 2),
    "laplacian unsquared": (partial(laplacian_loss, squared=False), 1),
    "laplacian cotangent": (partial(laplacian_loss, method="cotangent"), 2),
    "normals": (normal_consistency_loss, 0),
    "arap": (arap, 2),
    "arap cotangent": (partial(arap, method="cotangent"), 2),
}
every_loss = pytest.mark.parametrize("loss", [loss for loss, _ in LOSSES.values()], ids=LOSSES)
both_weights = pytest.mark.parametrize("method", ["uniform", "cotangent"])


@pytest.fixture
def mesh():
    """Open, with a flipped face, three faces on one edge and an unused vertex."""
    verts, faces = ico_sphere(0, dtype=torch.float64)
    verts = torch.cat([verts, torch.tensor([[-1.0, 1.5, 1], [9, 9, 9]])])
    faces = torch.cat([faces[:17], faces[17:18].flip(1), torch.tensor([[0, 5, 12]])])
    return verts + 0.2 * torch.randn_like(verts), faces


def wings(faces):
    """For each edge, the vertices opposite it."""
    found = {}
    for face in faces.tolist():
        for corner in face:
            found.setdefault(tuple(sorted(set(face) - {corner})), []).append(corner)
    return found


def rings(verts, faces, method):
    """For each used vertex, its neighbours and their weights."""
    found = {}
    for (i, j), opposite in wings(faces).items():
        angles = [
            torch.cosine_similarity(verts[i] - verts[k], verts[j] - verts[k], 0).acos() for k in opposite
        ]
        weight = 1.0 if method == "uniform" else sum(1 / angle.tan() for angle in angles)
        found.setdefault(i, {})[j] = found.setdefault(j, {})[i] = float(weight)
    return [(i, list(ring), verts.new_tensor([*ring.values()])[:, None]) for i, ring in found.items()]


def test_edge_loss(mesh):
    verts, faces = mesh
    lengths = torch.stack([torch.dist(verts[i], verts[j]) for i, j in sorted(wings(faces))])
    for target in (0, 0.7, torch.tensor(0.5), torch.rand_like(lengths)):
        assert_close(edge_loss(verts, faces, target_length=target), (lengths - target).square().mean())
    assert len(lengths) == len(mesh_edges(faces))


@both_weights
def test_laplacian_loss(mesh, method):
    verts, faces = mesh
    offsets = [(w * verts[ring]).sum(0) / w.sum() - verts[i] for i, ring, w in rings(verts, faces, method)]
    lengths = torch.stack(offsets).norm(dim=1)
    assert_close(laplacian_loss(verts, faces, method=method), lengths.square().mean())
    assert_close(laplacian_loss(verts, faces, method=method, squared=False), lengths.mean())


def test_normal_consistency_loss(mesh):
    verts, faces = mesh
    terms = []
    for (i, j), opposite in wings(faces).items():
        normals = [torch.linalg.cross(verts[j] - verts[i], verts[k] - verts[i]) for k in opposite]
        terms += [1 - torch.cosine_similarity(m, -n, 0) for m, n in itertools.combinations(normals, 2)]
    assert_close(normal_consistency_loss(verts, faces), torch.stack(terms).mean())


@both_weights
def test_arap_loss(mesh, method):
    rest, faces = mesh
    verts = rest + 0.5 * torch.randn_like(rest)
    energy = total = 0
    for i, ring, w in rings(rest, faces, method):
        before, after, w = rest[ring] - rest[i], verts[ring] - verts[i], w.clamp(min=0)
        covariance = (w * after).T @ before
        fit = torch.linalg.svdvals(covariance) @ rest.new_tensor([1, 1, covariance.det().sign()])
        energy, total = energy + (w * (before**2 + after**2)).sum() - 2 * fit, total + w.sum()
    assert_close(arap_loss(verts, rest, faces, method=method), energy / total)


@both_weights
@pytest.mark.parametrize("flat", [False, True])
def test_arap_at_rest_is_free_of_rigid_motion_and_has_the_right_hessian(method, flat):
    rest, faces = ico_sphere(0, dtype=torch.float64)
    if flat:
        rest, faces = rest * torch.tensor([1, 0, 1]), faces[:5]
    loss = partial(arap_loss, rest_verts=rest, faces=faces, method=method)
    spin = torch.randn(3, 3, dtype=torch.float64)
    for verts in (rest, rest @ torch.matrix_exp(spin - spin.T) + 5):
        assert loss(verts) < 1e-28 and grad(loss)(verts).abs().max() < 1e-14
    direction, step = torch.randn_like(rest), 1e-5
    bend = (loss(rest + step * direction) + loss(rest - step * direction)) / step**2
    for outer, inner in itertools.product([jacrev, jacfwd], repeat=2):
        assert_close(torch.einsum("ab,abcd,cd", direction, outer(inner(loss))(rest), direction), bend)


@every_loss
def test_derivatives_match_finite_differences(loss, mesh):
    verts, faces = mesh
    inputs = verts.requires_grad_(), MeshTopology(faces, len(verts))
    assert torch.autograd.gradcheck(loss, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(("loss", "power"), LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_losses_are_exactly_homogeneous(loss, power, scale, mesh):
    verts, faces = mesh[0].float() / 128, mesh[1]
    for order, function in enumerate([loss, grad(loss), hessian(loss)]):
        assert torch.equal(function(verts * scale, faces), function(verts, faces) * scale ** (power - order))


@every_loss
def test_ragged_batches_vmap_and_topology_agree(loss, mesh):
    verts, faces = mesh
    verts, padded = torch.stack([verts, 2 * verts, verts]), faces.repeat(3, 1, 1)
    padded[1, :6] = padded[2] = -1
    verts[1:, -1] = torch.nan
    expected = torch.stack([loss(verts[0], faces), loss(verts[1], faces[6:]), loss(verts[2], faces[:0])])
    assert expected[2] == 0
    assert_close(loss(verts, MeshTopology(padded, 14), reduction="none"), expected)
    assert_close(loss(verts, padded), expected.mean())
    assert_close(vmap(loss)(verts, padded), expected)
    assert_close(vmap(jacrev(loss))(verts, padded), grad(loss)(verts, padded, reduction="sum"))


@every_loss
def test_collapsed_meshes_have_finite_gradients_and_nan_shows(loss, mesh):
    verts, faces = mesh
    faces = torch.cat([faces, torch.tensor([[3, 3, 4], [5, 5, 5]])])
    for squash in ([1, 1, 1], [1, 0, 0], [0, 0, 0]):
        assert grad(loss)(verts.float() * torch.tensor(squash), faces).abs().max() < 10
    verts[2, 1] = torch.nan
    assert loss(verts, faces).isnan()


@every_loss
def test_losses_compile_without_graph_breaks(loss, mesh):
    verts, faces = mesh
    verts.requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: loss(*inputs), fullgraph=True, backend="aot_eager")
    (gradient,) = torch.autograd.grad(compiled(verts, MeshTopology(faces, len(verts))), verts)
    assert_close(gradient, grad(loss)(verts, faces))


def test_bad_arguments_are_refused(mesh):
    verts, faces = mesh
    with pytest.raises(ValueError, match="verts has 14 rows, but the topology was built for 13"):
        edge_loss(verts, MeshTopology(faces, 13))
    with pytest.raises(ValueError, match="target_length must have shape"):
        edge_loss(verts, faces, target_length=torch.ones(5))
    with pytest.raises(ValueError, match="rest_verts must have shape"):
        arap_loss(verts, verts[1:], faces)
    with pytest.raises(ValueError, match="method must be one of"):
        laplacian_loss(verts, faces, method="cot")
    with pytest.raises(ValueError, match="reduction must be one of"):
        normal_consistency_loss(verts, faces, reduction="max")
