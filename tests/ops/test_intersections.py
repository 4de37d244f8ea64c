from functools import cache

import pytest
import torch

import geomtaichi as gt
from geomtaichi import intersections, self_intersections
from tests.support import contact_reference as exact

DTYPES = [torch.float32, torch.float64]
FIRST, SECOND, BOTH = [[0, 1, 2]], [[3, 4, 5]], [[0, 1, 2], [3, 4, 5]]


@cache
def awkward_pairs():
    """Pairs (N, 6, 3) that touch, lie in one plane, share corners or collapse, or all but do."""
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(0)
        lattice = torch.randint(0, 3, (6, 60, 6, 3), generator=generator).float()
        lattice[1:3] += torch.randint(0, 2, (2, 60, 6, 3), generator=generator)
        lattice[1, ..., 2] = 1
        lattice[2, ..., 2] = lattice[2, ..., 0] - lattice[2, ..., 1]
        lattice[3, :, 1] = 2 * lattice[3, :, 0] - lattice[3, :, 2]
        lattice[3, :30, 4] = lattice[3, :30, 5]
        lattice[3, :15, :, 1:] = lattice[3, :15, :, :1]
        lattice[4] = lattice[2] * 0.1 + 0.3
        lattice[5] = lattice[0] * 0.1 - 0.7
        lattice[:, ::3, 3] = lattice[:, ::3, 1]
        lattice[:, ::6, 5] = lattice[:, ::6, 0]
    pairs = [exact.rational(points) for points in lattice.flatten(0, 1).tolist()]
    between = [exact.meet(p[:3], p[3:]) for p in pairs]
    within = [meets and exact.meet_within_a_mesh(p[:3], p[3:]) for p, meets in zip(pairs, between)]
    return lattice.flatten(0, 1), between, within


def crumpled(level=2, noise=0.15):
    verts, faces = gt.ico_sphere(level)
    return verts + noise * torch.randn_like(verts), faces


def one_by_one(verts, faces, other_verts=None):
    """All pairs of faces, each as a batch item of its own, so that no tree is involved."""
    numbers = torch.arange(len(faces))
    if other_verts is None:
        pairs = torch.combinations(numbers)
        found = self_intersections(verts, faces[pairs])
    else:
        pairs = torch.cartesian_prod(numbers, numbers)
        found = intersections(verts, faces[pairs[:, :1]], other_verts, faces[pairs[:, 1:]])
    return pairs[found[:, 0, 0] >= 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_awkward_pairs_agree_with_rational_arithmetic(device, dtype):
    points, between, within = awkward_pairs()
    assert 60 < sum(within) < sum(between) - 60 < len(points) - 120
    power = 100 if dtype == torch.float32 else 900
    for scale in 1, 2.0**power, 2.0**-power:
        verts = points.to(device, dtype) * scale
        for a, b in (FIRST, SECOND), (SECOND, FIRST):
            found = intersections(verts, torch.tensor(a), verts, torch.tensor(b))
            assert (found[:, 0, 0] == 0).tolist() == between
            assert (self_intersections(verts, torch.tensor(a + b))[:, 0, 1] == 1).tolist() == within


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tree_loses_no_pair(device, dtype):
    verts, faces = crumpled()
    verts = verts.to(dtype)
    expected = one_by_one(verts, faces)
    assert len(expected) > 50
    assert torch.equal(self_intersections(verts, faces), expected)
    assert torch.equal(intersections(verts, faces, verts + 0.2, faces), one_by_one(verts, faces, verts + 0.2))


def test_seams_do_not_count_and_doubled_faces_do(device):
    verts, faces = gt.ico_sphere(2)
    soup = verts[faces].flatten(0, 1)
    assert self_intersections(soup, torch.arange(len(soup)).view(-1, 3)).shape == (0, 2)
    doubled = torch.cat([faces, faces[7:8].flip(-1)])
    assert self_intersections(verts, doubled).tolist() == [[7, len(faces)]]


def test_a_huge_face_meets_a_tiny_mesh(device):
    verts, faces = gt.ico_sphere(1)
    verts = verts + 0.01
    plane = torch.tensor([[-1.0, -1, 0], [2, -1, 0], [-1, 2, 0]])
    heights = verts[faces, 2]
    expected = ((heights.amin(-1) <= 0) & (heights.amax(-1) >= 0)).nonzero()[:, 0]
    one = torch.tensor(FIRST)
    assert torch.equal(intersections(plane * 1e30, one, verts * 1e-25, faces)[:, 1], expected)
    assert torch.equal(intersections(verts * 1e-25, faces, plane * 1e30, one)[:, 0], expected)


def test_batches_are_padded_and_items_independent(device):
    verts, faces = crumpled()
    batch = torch.stack([verts, gt.ico_sphere(2)[0], verts, verts])
    batch[3, 5, 1] = torch.nan
    padded = faces.repeat(4, 1, 1)
    padded[2, ::2] = -1

    def against_a_copy(a, b):
        return intersections(a, b, verts + 0.1, faces)

    for find in self_intersections, against_a_copy:
        found = find(batch, padded)
        assert torch.equal(torch.vmap(find)(batch, padded), found)
        for item in range(4):
            alone = find(batch[item], padded[item])
            assert torch.equal(found[item, : len(alone)], alone)
            assert (found[item, len(alone) :] == -1).all()
        assert (found[3] == -1).all()
        assert (found[2, :, 0] % 2 == 1).all() and (found[2] >= 0).any()
        assert find(verts, faces[:0]).shape == (0, 2)
        assert find(batch[:0], faces).shape == (0, 0, 2)
    assert intersections(verts, faces, verts, faces[:0]).shape == (0, 2)


def test_many_pairs_are_all_listed_or_refused(device):
    verts, faces = torch.randn(3, 3), torch.tensor(FIRST * 100)
    assert torch.equal(
        self_intersections(verts, faces, max_pairs=4950), torch.combinations(torch.arange(100))
    )
    with pytest.raises(ValueError, match="max_pairs=4,949"):
        self_intersections(verts, faces, max_pairs=4949)


def test_bad_arguments_are_named():
    verts, faces = gt.ico_sphere(0)
    with pytest.raises(ValueError, match="faces_b must lie in"):
        intersections(verts, faces, verts, faces + 1)
    with pytest.raises(ValueError, match="verts_a must have shape"):
        intersections(verts[:, :2], faces, verts, faces)
    with pytest.raises(ValueError, match="faces must lie in"):
        self_intersections(verts, faces + 1)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)  # Torch 2.6 needs it.
def test_it_compiles_as_one_graph():
    verts, faces = crumpled(1, 0.3)
    compiled = torch.compile(self_intersections, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(verts, faces), self_intersections(verts, faces))
