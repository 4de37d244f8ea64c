import pytest
import torch

import contact_table as brute
import geomtaichi as gt
from geomtaichi import collision_loss, intersections, mesh_distance, self_collision_loss, self_intersections

DTYPES = [torch.float32, torch.float64]


def bar(*half_sizes):
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)
    quads = torch.tensor([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    return corners * torch.tensor(half_sizes), torch.cat([quads[:, :3], quads[:, [0, 2, 3]]])


def two_balls(offset, dtype=torch.float64, level=1):
    verts, faces = gt.ico_sphere(level, dtype=dtype)
    a, b = (verts + 0.02 * torch.randn_like(verts) for _ in range(2))
    return a + a.new_tensor([offset, 0.1, 0]), faces, b, faces


def joined(verts_a, faces_a, verts_b, faces_b):
    return torch.cat([verts_a, verts_b]), torch.cat([faces_a, faces_b + len(verts_a)])


def descend(loss, start, rate, steps):
    x = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([x], rate)
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(x)
        if value == 0:
            break
        value.backward()
        optimizer.step()
    return x.detach()


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_derivatives_against_brute_force(device, dtype):
    a, faces, b, _ = two_balls(1.6, dtype)
    for ours, reference in (
        (
            lambda x: collision_loss(x, faces, b, faces, margin=0.5),
            lambda x: brute.collision(x, faces, b.double(), faces, 0.5),
        ),
        (
            lambda x: self_collision_loss(*joined(x, faces, b, faces), margin=0.5),
            lambda x: brute.self_collision(*joined(x, faces, b.double(), faces), 0.5),
        ),
    ):
        gradient, value = torch.func.grad_and_value(reference)(a.double())
        tolerance = 3000 * torch.finfo(dtype).eps
        got = *torch.func.grad_and_value(ours)(a), torch.func.jvp(ours, (a,), (a.cos(),))[1]
        for own, expected in zip(got, (gradient, value, (gradient * a.double().cos()).sum())):
            torch.testing.assert_close(own.double(), expected, rtol=tolerance, atol=tolerance)


def test_zero_exactly_when_the_margin_is_kept(device):
    along, across = bar(2, 0.1, 0.1), bar(0.1, 2, 0.1)
    meshes = along[0] + torch.tensor([0.01, 0.02, 0.25]), along[1], *across
    assert collision_loss(*meshes, margin=0.049) == 0 < collision_loss(*meshes, margin=0.051)
    mesh = joined(*meshes)
    assert (
        self_collision_loss(*mesh, margin=0.049) == 0 < self_collision_loss(*mesh, margin=torch.tensor(0.051))
    )


def test_a_mesh_does_not_repel_its_own_surroundings(device):
    verts, faces = gt.ico_sphere(3)
    for mesh in (verts, faces), (verts * torch.tensor([1, 1, 0.01]), faces), bar(1, 1, 0.01):
        assert self_collision_loss(*mesh, margin=0.5) == 0


@pytest.mark.parametrize("scene", ["crossed bars", "one inside the other", "balls"])
def test_a_rigid_mesh_is_pushed_out(scene):
    a, faces_a, b, faces_b = two_balls(0.8, torch.float32)
    if scene == "crossed bars":  # No vertex is anywhere near the other bar.
        (a, faces_a), (b, faces_b) = bar(2, 0.1, 0.1), bar(0.1, 2, 0.1)
        a = a + torch.tensor([0.01, 0.02, 0.15])
    if scene == "one inside the other":
        a = a * 0.2
    shift = descend(
        lambda x: collision_loss(a + x, faces_a, b, faces_b, margin=0.02), torch.zeros(3), 0.02, 300
    )
    assert mesh_distance(a + shift, faces_a, b, faces_b).distance >= 0.02
    assert not gt.contains(a + shift, b, faces_b).any()


def test_adam_alone_removes_the_crossings():
    meshes = a, faces, b, _ = two_balls(1.7, torch.float32, level=2)
    verts, both = joined(*meshes)
    assert len(self_intersections(verts, both)) > 40
    assert not len(
        self_intersections(descend(lambda x: self_collision_loss(x, both), verts, 2e-3, 300), both)
    )
    moved = descend(lambda x: collision_loss(x, faces, b, faces), a, 3e-3, 300)
    assert not len(intersections(moved, faces, b, faces))


def test_batches_padding_scale_and_bad_values(device):
    a, faces, b, _ = two_balls(1.6, torch.float32)
    verts, both = joined(a, faces, b, faces)
    for loss, start, cells in (
        (
            lambda x, f, s=1.0, **more: collision_loss(x * s, f, b * s, faces, margin=0.3 * s, **more),
            a,
            faces,
        ),
        (lambda x, f, s=1.0, **more: self_collision_loss(x * s, f, margin=0.3 * s, **more), verts, both),
    ):
        batch = torch.cat([start, torch.full((1, 3), torch.nan)]).repeat(4, 1, 1)
        batch[3, 0, 0] = torch.nan
        padded = cells.repeat(4, 1, 1)
        padded[1, :9], padded[2] = -1, -1
        values = loss(batch.requires_grad_(), padded, reduction="none")
        expected = [loss(start, cells), loss(start, cells[9:]), torch.tensor(0.0), torch.tensor(torch.nan)]
        torch.testing.assert_close(values, torch.stack(expected), equal_nan=True)
        gradient = torch.autograd.grad(values[:3].sum(), batch)[0]
        assert gradient.isfinite().all() and gradient[0].any() and not gradient[2:].any()
        for scale in 2.0**-80, 2.0**80:
            torch.testing.assert_close(loss(start, cells, scale) / scale, values[0])
    with pytest.raises(ValueError, match="margin must be at least 0"):
        self_collision_loss(verts, both, margin=-1)


@pytest.mark.parametrize("margin", [0, 0.4])
@pytest.mark.parametrize("kind", ["obstacle", "both move", "self"])
def test_costs_have_the_terms_of_the_losses_and_their_slopes(kind, margin):
    th = pytest.importorskip("theseus")
    from geomtaichi.theseus.collisions import CollisionCost, SelfCollisionCost

    a, faces, b, _ = two_balls(1.6, level=0)
    if kind == "self":
        verts, both = joined(a, faces, b, faces)
        cost = SelfCollisionCost(
            torch.stack([verts, verts * verts.new_tensor([1, 1.1, 1])]), both, margin=margin
        )
        expected = brute.self_collision(verts, both, margin, tension=0)
    else:
        other = b if kind == "obstacle" else th.Vector(tensor=b.reshape(1, -1))
        cost = CollisionCost(torch.stack([a, a - 0.3]), faces, other, faces, margin=margin)
        expected = brute.collision(a, faces, b, faces, margin, tension=0)
    jacobians, errors = cost.jacobians()
    assert errors.shape == (2, cost.dim()) and expected > 0
    torch.testing.assert_close(errors[0].sum(), expected)
    for variable, jacobian in zip(cost.optim_vars, jacobians, strict=True):
        start, step = variable.tensor, 1e-7 * torch.randn_like(variable.tensor)
        variable.update(start + step)
        change = cost.error() - errors
        variable.update(start)
        torch.testing.assert_close((jacobian @ step[..., None])[..., 0], change, rtol=1e-4, atol=1e-11)


@pytest.mark.parametrize("kind", ["between", "self"])
def test_the_sparse_solver_parts_two_balls(kind):
    th = pytest.importorskip("theseus")
    from geomtaichi.theseus import LaplacianCost, SparseSolver
    from geomtaichi.theseus.collisions import CollisionCost, SelfCollisionCost

    meshes = a, faces, b, _ = two_balls(1.7, level=2)
    start, cells = (a, faces) if kind == "between" else joined(*meshes)
    verts = th.Vector(tensor=start.reshape(1, -1).clone())
    objective = th.Objective(dtype=torch.float64)
    objective.add(LaplacianCost(verts, cells, start))
    objective.add(
        CollisionCost(verts, faces, b, faces, margin=0.02)
        if kind == "between"
        else SelfCollisionCost(verts, cells, margin=0.02)
    )
    objective.update()
    th.LevenbergMarquardt(objective, linear_solver_cls=SparseSolver, max_iterations=20).optimize(damping=0.01)
    moved = verts.tensor.view(-1, 3)
    assert not len(intersections(moved[: len(a)], faces, b if kind == "between" else moved[len(a) :], faces))
    assert (moved - start).norm(dim=-1).max() < 0.6


def test_vmap_of_an_exported_loss():
    verts, faces = gt.ico_sphere(0)

    class Loss(torch.nn.Module):
        def forward(self, moved):
            return gt.collision_loss(moved, faces, verts, faces)

    batch = verts + torch.tensor([[1.5, 0.1, 0.2], [1.2, 0.3, 0.1]])[:, None]
    exported = torch.export.export(Loss(), (batch[0],)).module()
    torch.testing.assert_close(torch.vmap(exported)(batch), torch.stack([Loss()(moved) for moved in batch]))
