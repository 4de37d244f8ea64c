"""The sparse products and the solve, against dense linear algebra."""

from functools import partial

import pytest
import torch

import geomtaichi as gt
from geomtaichi.solve.hierarchy import levels_for
from geomtaichi.solve.linear import Limits, Method
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.regularizers import Laplacian
from geomtaichi.solve.residuals import Blocks, Factored, SparseJacobian
from geomtaichi.solve.rings import Rings
from geomtaichi.solve.system import PlacedBlocks, System
from geomtaichi_kernels.runtime.launch import launches
from geomtaichi_kernels.sparse import solve as kernels
from geomtaichi_kernels.sparse import state
from tests.support.systems import mesh_problem
from tests.support.transforms import TRANSFORMS

F64 = torch.float64
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def small_problem(p, v):
    """SparseJacobian, errors and a diagonal that all depend on `p` (2, 3) and `v` (3, 3), with a repeat and a
    -1."""
    corners = torch.tensor([[[0, 2], [1, 1], [2, -1]]])
    general = Blocks(
        v[None, :, :1].sin(), (SparseJacobian.at_corners(corners, (v[:, None] * p)[None, :, None]),)
    )
    rows, columns = torch.tensor([0, 0, 1]), torch.tensor([[0, 1, 2]])
    isotropic = Blocks(p[None], (SparseJacobian(rows, columns, (v[0] + p[1]).view(1, 3, 1, 1)),))
    return [general, isotropic], torch.cat([2 + v.square(), 0.3 * v.cos()], -1)[None]


def whole_jacobian(terms, nodes):
    """From the definition of `SparseJacobian`."""
    parts = []
    for errors, ((rows, columns, values),) in terms:
        values = values * torch.eye(3) if values.shape[-1] == 1 else values
        in_row = (rows[:, None] == torch.arange(errors.shape[1])).to(values)
        in_column = (columns[..., None] == torch.arange(nodes)).to(values)
        part = (
            in_row[:, :, None, None, None]
            * in_column[:, :, None, None, :, None]
            * values[:, :, None, :, None]
        ).sum(1)
        parts.append(part.reshape(len(part), -1, 3 * nodes).expand(len(errors), -1, -1))
    return torch.cat(parts, 1)


def sparse_step(p, v, method):
    terms, diagonal = small_problem(p, v)
    system = System([PlacedBlocks(blocks) for blocks in terms], 3, Memo())
    return torch.cat(system.times(system.solve(system.gradient(), diagonal, method)), 1)[0]


def dense_step(p, v):
    terms, diagonal = small_problem(p, v)
    jacobian, errors = whole_jacobian(terms, 3)[0], torch.cat([blocks.errors.reshape(-1) for blocks in terms])
    blocks = diagonal[0].index_select(1, torch.tensor([0, 3, 5, 3, 1, 4, 5, 4, 2])).view(3, 3, 3)
    hessian = jacobian.T @ jacobian + (torch.eye(3)[:, None, :, None] * blocks[:, :, None]).reshape(9, 9)
    return jacobian @ (torch.linalg.inv(hessian) @ (jacobian.T @ errors))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(transform, device):
    p, v = torch.randn(2, 3, dtype=F64), torch.randn(3, 3, dtype=F64)
    method = Method(levels_for(torch.empty(0, 2, dtype=torch.int64), 3, F64), Limits(1e-14, 100))

    def ours():
        return TRANSFORMS[transform](lambda p, v: sparse_step(p, v, method), p.clone(), v.clone())

    if transform == "linearize":
        with pytest.raises(NotImplementedError, match="cannot be traced"):
            ours()
    else:
        torch.testing.assert_close(
            ours(), TRANSFORMS[transform](dense_step, p.clone(), v.clone()), rtol=1e-9, atol=1e-10
        )


@pytest.mark.parametrize("transform", sorted(TRANSFORMS.keys() - {"linearize"}))
def test_links_and_a_coupling_under_each_transform(transform):
    p, v = torch.randn(2, 3, dtype=F64), torch.randn(3, 3, dtype=F64)
    method = Method(levels_for(torch.empty(0, 2, dtype=torch.int64), 3, F64), Limits(1e-14, 100))

    def step(p, v, sparse):
        rows, columns, link = torch.tensor([0, 1]), torch.tensor([[0, 2]]), torch.tensor([0, 0])
        own, outer = SparseJacobian(rows, columns, p[None, :, None]), v[None, :2, None].sin()
        inner = SparseJacobian(link, columns, torch.stack([v, v.cos()])[None])
        coupling, right = 0.2 * v.sin().reshape(1, 1, 9), v[None]
        if sparse:
            blocks = Blocks(p[None, :, :1], (Factored(own, link, outer, inner, 1, rows),))
            system = System([PlacedBlocks(blocks)], 3, Memo())
            return system.solve(right, torch.ones_like(right), method, coupling=coupling).reshape(9)
        direct, linked = (
            whole_jacobian([Blocks(p[None, :n], (x,))], 3)[0] for n, x in ((2, own), (1, inner))
        )
        jacobian = direct + outer[0, :, 0] @ linked
        return torch.linalg.inv(
            jacobian.T @ jacobian + torch.eye(9) - coupling[0].T @ coupling[0]
        ) @ v.reshape(9)

    ours, theirs = (
        TRANSFORMS[transform](partial(step, sparse=x), p.clone(), v.clone()) for x in (True, False)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (F64, 1e-12)])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_a_solve_with_coarse_levels(dtype, tolerance, size, device):
    terms, system, levels = mesh_problem(3, 2, dtype)
    jacobian = torch.cat([blocks.dense([3 * 642])[0] for blocks in terms], 1).double()
    right, iterations = torch.randn(2, 642, 3, dtype=dtype), []
    method = Method(levels, Limits(tolerance, 500), iterations=iterations)
    x = system.solve(size * right, torch.zeros_like(right), method).double().view(2, -1, 1) / size
    assert (jacobian.mT @ (jacobian @ x) - right.view(2, -1, 1)).norm() < 100 * tolerance * right.norm()
    flat = levels_for(torch.empty(0, 2, dtype=torch.int64), 642, dtype)
    system.solve(right, torch.zeros_like(right), method._replace(levels=flat, limits=Limits(tolerance, 2000)))
    assert len(levels.bounds) == 4 and iterations[0] < iterations[1] / 2


@pytest.mark.parametrize("items", [1, 3])
def test_a_gpu_with_more_threads_than_rows_sums_them_all(items, device, monkeypatch):
    monkeypatch.setattr(state, "gpu_threads", lambda *_: 2000)
    terms, system, levels = mesh_problem(2, items, F64)
    jacobian = torch.cat([blocks.dense([3 * 162])[0] for blocks in terms], 1)
    right = torch.randn(items, 162, 3, dtype=F64)
    x = system.solve(right, torch.zeros_like(right), Method(levels, Limits(1e-12, 500)))
    torch.testing.assert_close(x.flatten(1), torch.linalg.solve(jacobian.mT @ jacobian, right.flatten(1)))


def test_the_bits_depend_on_neither_the_threads_nor_the_batch(monkeypatch):
    terms, system, levels = mesh_problem(4, 2, torch.float32)
    method, right = Method(levels, Limits(1e-4, 200)), system.gradient()
    before = launches["sparse_solve"]
    expected = system.solve(right, torch.zeros_like(right), method)[1:]
    assert launches["sparse_solve"] == before + 1
    errors, (derivatives,) = terms[0]
    terms = [
        Blocks(
            errors[1:], (SparseJacobian(derivatives.rows, derivatives.columns[1:], derivatives.values[1:]),)
        ),
        terms[1],
    ]
    second = System(
        [PlacedBlocks(terms[0]), PlacedBlocks(terms[1]._replace(errors=terms[1].errors[1:]))], 2562, Memo()
    )
    monkeypatch.setattr(kernels, "WORTH_THREADS", 0)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        got = second.solve(second.gradient(), torch.zeros_like(expected), method)
    finally:
        torch.set_num_threads(threads)
    assert launches["sparse_solve"] > before + 10 and torch.equal(got, expected)


def test_entries_that_stay_put_are_sorted_once():
    verts, faces = gt.ico_sphere(1)
    laplacian, patterns = Laplacian(Rings(gt.mesh_edges(faces), 42), verts.dtype), Memo()
    counts = []
    for weight in 1.0, 2.0:
        blocks = laplacian(verts[None]).scaled(torch.full((1, 1, 1), weight))
        gradient = System([PlacedBlocks(blocks)], 42, patterns).gradient()
        counts.append((launches["sparse_sort"], gradient / weight**2))
    assert counts[0][0] == counts[1][0] and torch.equal(counts[0][1], counts[1][1])


def test_levels_of_loose_pieces_and_lone_nodes():
    faces = gt.ico_sphere(0).faces + 13 * torch.arange(50)[:, None, None]
    levels = levels_for(gt.mesh_edges(faces.flatten(0, 1)), 13 * 50, F64)
    sizes = levels.bounds.diff()[:, 0].tolist()
    assert sizes[0] == 650 and 50 <= sizes[1] <= 100 and levels.probes[:, 12::13].count_nonzero() == 0
