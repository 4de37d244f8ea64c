import pytest
import torch

import geomtaichi as gt
from geomtaichi import collision_loss, intersections, mesh_distance, self_collision_loss, self_intersections
from tests.support import contact_table as brute
from tests.support.scenes import bar, joined, tube

DTYPES = [torch.float32, torch.float64]


def two_balls(offset, dtype=torch.float64, level=1):
    verts, faces = gt.ico_sphere(level, dtype=dtype)
    a, b = (verts + 0.02 * torch.randn_like(verts) for _ in range(2))
    return a + a.new_tensor([offset, 0.1, 0]), faces, b, faces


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
            lambda x: brute.self_collision(*joined(x, faces, b.double(), faces), 0.5, closed=True),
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
def test_costs_have_the_terms_of_the_losses_and_their_derivatives(kind, margin):
    th = pytest.importorskip("theseus")
    from geomtaichi.theseus.collisions import CollisionCost, SelfCollisionCost

    a, faces, b, _ = two_balls(1.6, level=0)
    if kind == "self":
        verts, both = joined(a, faces, b, faces)
        cost = SelfCollisionCost(
            torch.stack([verts, verts * verts.new_tensor([1, 1.1, 1])]), both, margin=margin
        )
        expected = brute.self_collision(verts, both, margin, tension=0, closed=True)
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


def limb(radius, length):
    verts, faces = gt.ico_sphere(3)
    return verts * torch.tensor([radius, radius, length / 2]), faces


@pytest.mark.parametrize("length", [0.5, 30])
def test_a_sleeve_has_no_inside_unless_it_is_given_one(length):
    sleeve, arm = tube(0.3, length), limb(0.2, 1.2 * length)
    assert collision_loss(*sleeve, *arm) == collision_loss(*arm, *sleeve, margin=0.05) == 0
    assert collision_loss(*sleeve, *arm, solid="b") == 0 < collision_loss(*sleeve, *arm, solid="a")
    assert self_collision_loss(*joined(*sleeve, *arm)) == 0


def test_a_scan_with_holes_has_an_inside():
    verts, faces = gt.ico_sphere(3)
    holed = faces[(verts[faces].mean(1)[:, 2] < 0.93) & (torch.rand(len(faces)) > 0.02)]
    meshes = 0.2 * verts, faces, verts[holed].flatten(0, 1), torch.arange(holed.numel()).view(-1, 3)
    assert collision_loss(*meshes) == pytest.approx(0.8 * len(verts), rel=0.01)
    assert collision_loss(*meshes, solid="neither") == 0
    with pytest.raises(ValueError, match="solid must be one of"):
        collision_loss(*meshes, solid=True)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("floor", [(5, 5), (1, 1), (1, 3)])
def test_resting_costs_nothing(floor, turned, device):
    (cube, faces), (base, _) = bar(1, 1, 1), bar(*floor, 1)
    turn = torch.linalg.matrix_exp(turned * torch.tensor([[0, 0.3, 0.5], [-0.3, 0, 0.7], [-0.5, -0.7, 0]]))
    meshes = (cube + torch.tensor([0, 0, 2])) @ turn, faces, base @ turn, faces
    top = faces[(base[faces][..., 2] > 0).all(1)]
    for loss in (
        collision_loss(*meshes),
        collision_loss(*meshes[:3], top),
        self_collision_loss(*joined(*meshes)),
    ):
        assert loss <= (1e-5 if turned else 0)


@pytest.mark.parametrize("aside", [0, 0.03])
def test_a_buried_face_is_seen_where_its_corners_are_not(aside, device):
    verts, faces = bar(0.5, 0.5, 0.5)
    start = torch.tensor([0.8, aside, aside / 2])
    derivative = torch.func.grad(lambda x: collision_loss(verts + x, faces, verts, faces))(start)
    assert derivative[0] < -0.9
    end = descend(lambda x: collision_loss(verts + x, faces, verts, faces), start, 0.01, 40)
    assert 0.999 < end[0] < 1.05


def test_sheets_that_cross_along_their_edges():
    verts, faces = tube(1, 2, around=4, along=3)
    plane = torch.tensor([[-9.0, -9, 0], [9, -9, 0], [0, 9, 0]]), torch.tensor([[0, 1, 2]])
    assert collision_loss(verts, faces, *plane) >= 4 * 2**0.5
    assert collision_loss(verts + torch.tensor([0, 0, 1]), faces, *plane) == 0


def test_a_skirt_through_a_leg_ends_outside():
    (rest, faces), leg = tube(0.3, 1), limb(0.2, 4)
    rest = rest + torch.tensor([0.25, 0.01, 0])

    def loss(x):
        contact = collision_loss(x, faces, *leg, margin=0.005)
        return contact + (contact > 0) * 100 * gt.arap_loss(x, rest, faces)

    skirt = descend(loss, rest, 0.005, 150)
    assert len(intersections(rest, faces, *leg)) > 30 and not len(intersections(skirt, faces, *leg))
    assert gt.winding_number(torch.zeros(1, 3), skirt, faces) > 0.5


def test_a_sunken_part_is_pushed_out_unless_it_is_grouped(device):
    ball, faces = gt.ico_sphere(2)

    def loss(shift, **options):
        return self_collision_loss(*joined(ball, faces, 0.3 * ball + shift, faces), **options)

    start, first = torch.tensor([0.9, 0.03, 0]), torch.arange(2 * len(faces)) < len(faces)
    assert not gt.contains(0.3 * ball + descend(loss, start, 0.04, 20), ball, faces).any()
    assert loss(start, groups=torch.stack([first, ~first])) > 0
    assert loss(start, margin=0.1, groups=torch.stack([first, first | ~first])) == 0
    with pytest.raises(TypeError, match="groups must be a mask"):
        loss(start, groups=first[None].long())


def test_vmap_of_an_exported_loss():
    verts, faces = gt.ico_sphere(0)

    class Loss(torch.nn.Module):
        def forward(self, moved):
            return gt.collision_loss(moved, faces, verts, faces)

    batch = verts + torch.tensor([[1.5, 0.1, 0.2], [1.2, 0.3, 0.1]])[:, None]
    exported = torch.export.export(Loss(), (batch[0],)).module()
    torch.testing.assert_close(torch.vmap(exported)(batch), torch.stack([Loss()(moved) for moved in batch]))


def test_a_jvp_in_one_mesh_compiles():
    a, faces, b, _ = two_balls(1.6, torch.float64)

    def pushed(x):
        return torch.func.jvp(lambda y: collision_loss(y, faces, b, faces), (x,), (x.cos(),))

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(pushed, fullgraph=True, backend="aot_eager")(a), pushed(a))


def test_a_room_has_no_inside_but_its_walls_push_back():
    (ball, faces), (room, walls) = gt.ico_sphere(2), bar(2, 2, 1.5)

    def loss(shift, **options):
        return collision_loss(0.3 * ball + shift, faces, room, walls.flip(1), **options)

    assert loss(torch.tensor([1.0, 0, 0])) == 0 < loss(torch.zeros(3), solid="both")
    assert 1.6 < descend(loss, torch.tensor([1.85, 0.1, 0]), 0.01, 50)[0] <= 1.7


@pytest.mark.parametrize("thickness", [0.005, 0.02, 0.06])
@pytest.mark.parametrize("start", [(0, 0, 0.1), (0.5, -0.3, 0.15)])
def test_a_ball_sunk_through_a_table_is_lifted_out(thickness, start):
    (ball, faces), table = gt.ico_sphere(2), bar(1.5, 1.5, thickness)
    end = descend(lambda x: collision_loss(0.3 * ball + x, faces, *table), torch.tensor(start), 0.01, 40)
    assert 0.3 <= end[2] - thickness < 0.32
