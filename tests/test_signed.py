import pytest
import torch

import geomtaichi as gt
import reference as ref
import scenes


def whole(verts, faces):
    return verts, faces


def unwelded(verts, faces):
    return scenes.soup(verts[faces])


def inside_out(verts, faces):
    return verts, faces.flip(1)


def with_a_hole(verts, faces):
    return verts, faces[verts[faces].mean(1)[:, 2] < 0.3]


def riddled(verts, faces):
    return verts, faces[torch.rand(len(faces)) < 0.55]


def overlapping(verts, faces):
    return torch.cat([verts, verts + 0.4]), torch.cat([faces, faces + len(verts)])


@pytest.mark.parametrize("change", [whole, unwelded, inside_out, with_a_hole, riddled, overlapping])
@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e-6, torch.float32), (1e6, torch.float32), (1, torch.float64)]
)
def test_sign_is_that_of_the_exact_winding_number(change, scale, dtype, device):
    verts, faces = gt.ico_sphere(3, dtype=dtype, device=device)
    verts, faces = change(verts * (1 + 0.3 * torch.rand(len(verts), 1)) * scale, faces)
    points = torch.cat([scenes.queries_for(verts, faces, 150)[160:], torch.randn(300, 3) * 0.6 * scale])
    winding = ref.winding_number(points.double(), verts.double(), faces).abs()
    distance, signed = gt.point_face_distance(points, verts, faces), gt.signed_distance(points, verts, faces)
    clear = ((winding - 0.5).abs() > 1e-3) & (distance > 1e-5 * scale)
    assert clear.float().mean() > 0.9 and 0.1 < (winding > 0.5).float().mean() < 0.9
    assert torch.equal(signed.abs(), distance)
    assert torch.equal((signed < 0)[clear], (winding > 0.5)[clear])
    assert torch.equal(gt.contains(points, verts, faces)[clear], (winding > 0.5)[clear])


def test_a_box_contains_its_inside_but_not_its_surface_or_nan(device):
    steps = torch.tensor([-0.5, 0, 2.0**-12, 0.75, 2, 2 + 2.0**-12, torch.nan])
    points = torch.cartesian_prod(steps, steps, steps)
    assert torch.equal(gt.contains(points, *scenes.box()), ((points > 0) & (points < 2)).all(1))


@pytest.mark.parametrize("change", [whole, inside_out])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_is_smooth_through_the_surface(change, dtype, device):
    verts, faces = scenes.box()
    verts, faces = change(verts.to(dtype), faces)
    turn = torch.linalg.matrix_exp(torch.tensor([[0, 0.3, -1], [-0.3, 0, 0.6], [1, -0.6, 0]], dtype=dtype))
    spots = torch.cat([0.1 + 1.8 * torch.rand(40, 2), torch.linspace(0.1, 1.9, 20)[:, None].repeat(1, 2)]).to(
        dtype
    )
    for rotation in torch.eye(3, dtype=dtype), turn:
        for height in -1e-3, -1e-7, 0, 1e-7, 1e-3:
            points = torch.cat([spots, torch.full_like(spots[:, :1], 2 + height)], 1) @ rotation
            gradient = torch.func.grad(lambda p, v: gt.signed_distance(p, v, faces).sum())(
                points, verts @ rotation
            )
            torch.testing.assert_close(gradient, rotation[2].expand_as(gradient), rtol=0, atol=1e-3)


def test_ragged_batch_and_a_refitted_index(device):
    verts, faces = gt.ico_sphere(2, device=device)
    ragged = torch.stack([faces, faces.where(verts[faces].mean(1)[:, 2:] < 0.5, -1)])
    points, index = torch.randn(100, 3) * 0.7, gt.MeshIndex(verts, ragged)
    for moved in verts, verts * 0.7 + 0.3:
        got = index.refit(moved).signed_distance(points)
        for item, cells in zip(got, ragged):
            expected = ref.signed_distance(points.double(), moved.double(), cells[cells[:, 0] >= 0])
            torch.testing.assert_close(item, expected.float())
