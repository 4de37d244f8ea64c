import pytest
import torch
from torch.func import vmap
from torch.testing import assert_close

import geomtaichi as gt
from geomtaichi.compat.pytorch3d import ops, structures
from geomtaichi.mesh.primitives import ico_sphere
from geomtaichi.mesh.sampling import interpolate, sample_surface

VERTS = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 3]])
# Areas 0, 1/2, padding, 3/2 and 0.
FACES = torch.tensor([[0, 1, 1], [0, 1, 2], [-1, -1, -1], [0, 1, 3], [2, 2, 2]])


def seed(number=0):
    return torch.Generator().manual_seed(number)


def test_points_are_uniform_by_area():
    count = 40_000
    points, face, barycentric = sample_surface(VERTS, FACES, count)
    assert face.unique().tolist() == [1, 3]
    assert (barycentric >= 0).all()
    assert_close(points, (barycentric[..., None] * VERTS[FACES[face]]).sum(1))
    # The small face is a quarter of the area, and so is each corner of a face cut at its midpoints.
    shares = torch.cat([face[:, None] == 1, barycentric > 0.5], 1).float().mean(0)
    assert (shares - 0.25).abs().max() < 4 * (0.25 * 0.75 / count) ** 0.5


def test_a_generator_fixes_the_draw_and_leaves_the_global_one_alone():
    state = torch.get_rng_state()
    first, again, other = (sample_surface(VERTS, FACES, 20, generator=seed(n)).points for n in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_draw_does_not_depend_on_scale(scale):
    verts, faces = ico_sphere(2)
    plain, scaled = (sample_surface(v, faces, 100, generator=seed()) for v in (verts, verts * scale))
    assert torch.equal(plain.face, scaled.face)
    assert_close(scaled.points / scale, plain.points)


def test_points_are_differentiable():
    def points(verts):
        return sample_surface(verts, FACES[1:4], 6, generator=seed()).points

    assert torch.autograd.gradcheck(points, VERTS.double().requires_grad_(), check_forward_ad=True)


def test_batches_and_vmap_draw_for_each_item():
    verts = torch.stack([VERTS, VERTS + 10])
    mapped = vmap(lambda v: sample_surface(v, FACES, 30), randomness="different")(verts)
    for points, face, barycentric in (sample_surface(verts, FACES, 30), mapped):
        assert points.shape == (2, 30, 3) and not torch.equal(barycentric[0], barycentric[1])
        assert_close(points[1], (barycentric[1, ..., None] * verts[1][FACES[face[1]]]).sum(1))


def test_a_mesh_without_area_is_sampled_on_its_faces():
    points, face, _ = sample_surface(VERTS, FACES[[2, 0]], 20)
    assert (face == 1).all() and (points[:, 1:] == 0).all() and points[:, 0].std() > 0.1


def test_items_that_cannot_be_sampled_give_nan():
    verts, faces = VERTS.repeat(3, 1, 1), FACES.repeat(3, 1, 1)
    verts[1, 3, 0], faces[2] = torch.nan, -1
    points, face, _ = sample_surface(verts, faces, 5)
    assert points[0].isfinite().all() and points[1:].isnan().all() and (face[1:] == -1).all()


def test_counts_and_empty_meshes():
    assert sample_surface(VERTS.half(), FACES, 0).points.shape == (0, 3)
    with pytest.raises(ValueError, match="count must be at least 0"):
        sample_surface(VERTS, FACES, -1)
    with pytest.raises(ValueError, match="at least one face"):
        sample_surface(VERTS, FACES[:0], 1)


def test_too_many_samples_are_refused_before_they_are_allocated():
    ball, count = gt.ico_sphere(0), 10**12
    for call in (
        lambda: gt.sample_surface(*ball, count),
        lambda: gt.sample_surface(ball.verts.expand(10**4, -1, -1), ball.faces, 10**8),
        lambda: gt.compare(ball, ball, samples=count),
        lambda: gt.volume_iou(ball, ball, samples=count),
        lambda: ops.sample_points_from_meshes(structures.Meshes([ball.verts], [ball.faces]), count),
    ):
        with pytest.raises(ValueError, match="over the limit"):
            call()


def test_interpolation_at_the_pixels_of_a_batch(device):
    values, faces = torch.randn(2, 6, 5), torch.randint(6, (4, 3))
    face, weights = torch.randint(-1, 4, (2, 3, 7)), torch.rand(2, 3, 7, 3)
    expected = torch.stack([(v[faces[f]] * w[..., None]).sum(-2) for v, f, w in zip(values, face, weights)])
    missing = face[..., None] < 0
    assert_close(
        interpolate(values, faces, face, weights.masked_fill(missing, torch.nan)), expected * ~missing
    )
    with pytest.raises(ValueError, match=r"face must lie in \[0, 3\]"):
        interpolate(values, faces, face + 1, weights)
