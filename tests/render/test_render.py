"""Cameras, the rasteriser and silhouettes."""

import pytest
import torch
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close

import geomtaichi as gt

F64 = torch.float64


def view(eye=(1.0, -3.0, 1.0), size=(48, 64), **options):
    return gt.Camera.look_at(torch.tensor(eye, dtype=F64), size=size, **options)


def test_opencvs_axes_and_pixel_centres():
    camera = view((0.0, -2, 0), (10, 20), fov=90)
    pixels, depth = camera.project(torch.tensor([[0, 0, 0], [1, 0, 0], [0, 2, 1]], dtype=F64))
    assert_close(pixels, torch.tensor([[10, 5], [12.5, 5], [10, 3.75]], dtype=F64))
    assert depth.tolist() == [2, 2, 4]
    pixels, depth = camera.project(camera.unproject(torch.full((10, 20), 3.0))[7, 2:3])
    assert_close(torch.cat([pixels[0], depth]), torch.tensor([2.5, 7.5, 3], dtype=F64))


@pytest.mark.parametrize("eye", [(1.0, -3.0, 1.0), (0.1, 0.02, 0.03)], ids=["outside", "inside"])
@pytest.mark.parametrize("mesh", ["dolphin", "soup"])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_fragments_agree_with_rays(device, dtype, mesh, eye):
    verts, faces = (
        gt.samples.dolphin() if mesh == "dolphin" else (torch.randn(60, 3), torch.arange(60).view(-1, 3))
    )
    verts, camera = verts.to(dtype), view(eye, fov=70).to(dtype)
    face, weights, depth = (x.flatten(0, 1) for x in gt.rasterize(verts, faces, camera))
    origin, directions = camera.to(F64).rays()
    hit = gt.raycast(origin, directions, verts.double(), faces)
    same, tolerance = face == hit.face, 2e4 * torch.finfo(dtype).eps
    assert (~same).sum() <= (2 if dtype == torch.float32 else 0) and (face >= 0).sum() > 50
    assert_close(weights[same].double(), hit.barycentric[same], atol=tolerance, rtol=0, equal_nan=True)
    assert_close(depth[same].double(), (hit.distance / directions.norm(dim=1))[same], atol=0, rtol=tolerance)


def test_vertices_and_edges_on_pixel_centres_leave_no_gap_and_ties_go_to_the_first(device):
    camera = view(size=(9, 9))
    verts = camera.unproject(2 + torch.rand(9, 9, dtype=F64))[::2, ::2].reshape(25, 3)
    first = torch.arange(25).view(5, 5)[:-1, :-1].reshape(-1, 1)
    faces = torch.cat([first + torch.tensor(corners) for corners in ([0, 1, 6], [0, 6, 5])])
    face = gt.rasterize(verts, faces.repeat(2, 1), camera).face[1:-1, 1:-1]
    assert face.min() >= 0 and face.max() < 32


def test_batches_padding_and_broken_meshes(device):
    verts, faces = gt.ico_sphere(1, dtype=F64, device=device)
    cameras = gt.Camera.look_at(torch.tensor([[3.0, 0, 1], [0, 4, 1]], dtype=F64), size=(12, 10))
    batch = torch.stack([verts, verts.index_fill(0, faces[0, :1], torch.nan)])[:, None]
    padded = torch.cat([faces, torch.full((1, 3), -1)])
    depth, image = gt.rasterize(batch, padded, cameras).depth, gt.silhouette(batch, padded, cameras)
    alone = cameras._replace(world_to_camera=cameras.world_to_camera[1])
    assert_close(
        (depth[0, 1], image[0, 1]),
        (gt.rasterize(verts, faces, alone).depth, gt.silhouette(verts, faces, alone)),
    )
    assert depth[1].isnan().all() and image[1].isnan().all()
    assert not gt.silhouette(verts, faces[:0], alone).any()


@pytest.mark.parametrize("scale", [2.0**-90, 2.0**90])
def test_any_scale(scale):
    verts, faces = gt.ico_sphere(1)
    plain, scaled = (
        gt.rasterize(verts * s, faces, gt.Camera.look_at(torch.tensor([3.0, 1, 1]) * s, size=(9, 9)))
        for s in (1, scale)
    )
    assert torch.equal(plain.face, scaled.face) and torch.equal(plain.depth * scale, scaled.depth)


@pytest.mark.parametrize("level", [1, 3, 6])
def test_an_areas_gradient_at_any_tessellation(level):
    verts, faces = gt.ico_sphere(level, dtype=F64)
    camera, one = view(size=(128, 128)), torch.tensor(1, dtype=F64)
    zoomed = lambda s: camera._replace(intrinsics=camera.intrinsics * torch.stack([s, s, one]))  # noqa: E731
    slope, area = torch.func.grad_and_value(lambda s: gt.silhouette(verts, faces, zoomed(s)).sum())(one)
    assert float(slope) == pytest.approx(2 * float(area), rel=0.02)


def test_one_surface_before_another_against_many_samples():
    ball, faces = gt.ico_sphere(4, dtype=F64)
    verts = torch.cat(
        [ball, 0.4 * ball + torch.tensor([0.5, -1.5, 0.4]), torch.eye(3) * 0.3 - torch.tensor([0, 1.4, 0])]
    )
    faces = torch.cat([faces, faces + len(ball), torch.arange(3)[None] + 2 * len(ball)])

    def drawn(shift, times, blend):
        camera = view(size=(48 * times, 48 * times))
        moved = verts + shift * (torch.arange(len(verts)) >= len(ball))[:, None] * torch.tensor([0, -1.0, 0])
        fragments = gt.rasterize(moved, faces, camera)
        image = (fragments.face >= 5120).double()[..., None]
        return (
            gt.antialias(image, moved, faces, camera, fragments)
            if blend
            else avg_pool2d(image[None, ..., 0], times)[0, ..., None]
        )

    zero = torch.tensor(0, dtype=F64)
    truth = drawn(zero, 12, False)
    assert (drawn(zero, 1, True) - truth).abs().sum() < 0.3 * (drawn(zero, 1, False) - truth).abs().sum()
    slope = (drawn(0.05, 12, False) - drawn(-0.05, 12, False)).sum() / 0.1
    assert torch.func.grad(lambda s: drawn(s, 1, True).sum())(zero).item() == pytest.approx(
        float(slope), rel=0.05
    )


@pytest.mark.parametrize("start", [-1.0, -4.0], ids=["apart", "out of sight"])
def test_the_loss_pulls_from_afar_to_a_shape_that_leaves_the_picture(start):
    verts, faces = gt.ico_sphere(2, dtype=F64)
    verts, camera, truth = 0.4 * verts, view((0.0, -3, 0)), torch.tensor([1.3, 0, 0.2], dtype=F64)
    mask = gt.silhouette(verts + truth, faces, camera)
    assert mask[:, -1].any() and gt.silhouette_loss(verts + truth, faces, camera, mask) == 0
    mask[20:23] = torch.nan
    shift = torch.tensor([start, 0, 0], dtype=F64, requires_grad=True)
    optimizer = torch.optim.Adam([shift], 0.15, betas=(0.7, 0.9))
    for step in range(110):
        optimizer.param_groups[0]["lr"] = 0.15 * 0.93 ** max(step - 45, 0)
        optimizer.zero_grad()
        gt.silhouette_loss(verts + shift * torch.tensor([1, 0, 1]), faces, camera, mask).backward()
        optimizer.step()
    assert (shift - truth).norm() < 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intrinsics": torch.zeros(3, 3)}, "not singular"),
        ({"world_to_camera": torch.eye(4) * torch.nan}, "must be finite"),
        ({"world_to_camera": view().world_to_camera.T}, "last rows"),
        ({"size": (10**5, 10**5)}, "at most 2"),
        ({"size": (0, 5)}, "the height must be at least 1"),
    ],
)
def test_bad_cameras(change, message):
    with pytest.raises(ValueError, match=message):
        gt.rasterize(*gt.ico_sphere(), view()._replace(**change))
