"""`MeshOptimizer`."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

import geomtaichi as gt

BALL = gt.ico_sphere(2)
EGG = gt.ico_sphere(3).verts * torch.tensor([1.3, 0.7, 0.5])


def to_egg(verts, faces):
    return gt.point_mesh_loss(EGG, verts, faces)


def run(optimizer, steps, loss=to_egg):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(optimizer.verts, optimizer.faces).backward()
        optimizer.step()
    return optimizer.verts.detach(), optimizer.faces


def stool():
    """A ball on four legs, between which a sphere would leave webs."""
    axis = torch.linspace(-0.6, 0.6, 60)
    x, y, z = torch.cartesian_prod(axis, axis, axis).T
    legs = torch.stack([x.abs() - 0.15, y.abs() - 0.15, ((z - 0.1).abs() - 0.25).relu()]).norm(dim=0) - 0.04
    seat = torch.stack([x, y, z - 0.3]).norm(dim=0) - 0.26
    return gt.Mesh(*gt.isosurface(legs.minimum(seat).view(60, 60, 60), bounds=(-0.6, 0.6)))


@pytest.mark.parametrize(("make", "steps"), [(gt.samples.dolphin, 250), (stool, 420)])
def test_a_sphere_grows_fins_and_legs_with_no_regulariser(make, steps):
    target = make()
    diagonal = float((target.verts.amax(0) - target.verts.amin(0)).norm())

    def chamfer(*mesh):
        return gt.chamfer_loss(*(gt.sample_surface(*m, 3000).points for m in (mesh, target)), squared=False)

    verts, faces = run(
        gt.MeshOptimizer(0.6 * BALL.verts, BALL.faces, steps=steps, edge_length=0.013 * diagonal),
        steps,
        chamfer,
    )
    assert gt.compare((verts, faces), target).chamfer_l1 < 9e-4 * diagonal
    lengths = verts[gt.mesh_edges(faces)].diff(dim=1).norm(dim=2)
    assert float(lengths.mean()) == pytest.approx(0.013 * diagonal, rel=0.2)
    assert len(faces) == 2 * len(verts) - 4 and not len(gt.self_intersections(verts, faces))


@pytest.mark.parametrize("edge_length", [None, 0.3])
def test_no_step_leaves_a_crossing(edge_length):
    def crossings(allowed):
        optimizer = gt.MeshOptimizer(*BALL, steps=40, edge_length=edge_length, allow_intersections=allowed)
        top = (BALL.verts[:, 2:] > 0.8).float()
        for _ in range(40):
            mesh = run(optimizer, 1, lambda verts, _, top=top: (top * verts[:, 2:]).sum())
            top = optimizer.carry(top)
            yield len(gt.self_intersections(*mesh))

    assert sum(crossings(False)) == 0 < sum(crossings(True))


@pytest.mark.parametrize(("unit", "weight"), [(2.0**-20, 2.0**-40), (2.0**20, 2.0**80)])
def test_any_unit_and_any_scale_of_the_loss(unit, weight):
    plain = run(gt.MeshOptimizer(*BALL, steps=20, edge_length=0.3), 5)
    scaled = gt.MeshOptimizer(unit * BALL.verts, BALL.faces, steps=20, edge_length=0.3 * unit)
    verts, faces = run(scaled, 5, lambda v, f: weight * to_egg(v / unit, f))
    assert_close((verts / unit, faces), plain)


def test_values_are_carried_across_remeshings():
    optimizer, values, remeshings = gt.MeshOptimizer(*BALL, steps=22, edge_length=0.1), BALL.verts, 0
    for _ in range(22):
        run(optimizer, 1, lambda verts, _: 0 * verts.sum())
        values, remeshings = optimizer.carry(values), remeshings + optimizer.remeshed
    assert 5 < remeshings < 22 and len(values) > 1000 and optimizer.verts.is_leaf
    assert_close(values, optimizer.verts)


def test_without_a_length_the_faces_and_the_tensor_stay_and_seams_stay_shut():
    soup = torch.cat([BALL.verts[BALL.faces].view(-1, 3), torch.full((1, 3), 7.0)])
    cells, given = torch.cat([torch.arange(960).view(-1, 3), torch.full((1, 3), -1)]), soup.clone()
    optimizer = gt.MeshOptimizer(soup, cells, steps=60)
    leaf, (verts, faces) = optimizer.verts, run(optimizer, 60)
    assert optimizer.verts is leaf and torch.equal(faces, cells) and torch.equal(soup, given)
    assert len(verts.unique(dim=0)) == 163 and (verts[-1] == 7).all()
    assert to_egg(verts, faces) < 0.002 * to_egg(soup, cells)


@pytest.mark.parametrize("edge_length", [None, 0.15])
def test_it_resumes_exactly(edge_length):
    optimizer, file = gt.MeshOptimizer(*BALL, steps=44, edge_length=edge_length), io.BytesIO()
    run(optimizer, 7)
    state, copied = optimizer.state_dict(), copy.deepcopy(optimizer)
    expected = run(optimizer, 9)
    torch.save(state, file)
    resumed = gt.MeshOptimizer(*gt.ico_sphere(0), steps=1)
    run(resumed, 1)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close([run(resumed, 9), run(copied, 9)], [expected] * 2, rtol=0, atol=0)


def test_a_gradient_that_is_not_finite_changes_nothing():
    optimizer = gt.MeshOptimizer(*BALL, steps=9, edge_length=0.3)
    run(optimizer, 2)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match="not finite"):
        run(optimizer, 1, lambda verts, _: verts[0, 0] / 0)
    assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


def test_a_loss_of_a_replaced_tensor_is_refused():
    optimizer = gt.MeshOptimizer(*BALL, steps=9, edge_length=0.3)
    stale = optimizer.verts
    with pytest.raises(RuntimeError, match="has no gradient"):
        run(optimizer, 2, lambda *_: to_egg(stale, BALL.faces))


def test_closures_and_schedulers():
    optimizer = gt.MeshOptimizer(*BALL, steps=9)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0)
    assert optimizer.step(lambda: to_egg(optimizer.verts, BALL.faces).backward() or 5) == 5
    assert torch.equal(optimizer.verts, BALL.verts)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"steps": 0}, "steps must be"), ({"lr": -1}, "lr must be"), ({"edge_length": 1e-5}, "too short")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        gt.MeshOptimizer(*BALL, **{"steps": 5, **options})
