from fractions import Fraction

import pytest
import torch

from geomtaichi_kernels.dsl.lanes import read3
from geomtaichi_kernels.geometry import predicates
from geomtaichi_kernels.runtime import backend
from geomtaichi_kernels.runtime.annotations import Ints2, Reals3
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch


@ti.kernel
def orientations(points: Reals3, signs: Ints2):
    for i, along in ti.ndrange(points.shape[0], 2):
        a, b, c, d = read3(points, i, 0), read3(points, i, 1), read3(points, i, 2), read3(points, i, 3)
        signs[i, along] = predicates.orientation(a, b, c, d, along)


def exact_signs(points):
    a, *rest = ([Fraction(x) for x in point] for point in points)
    u, v, w = ([x - y for x, y in zip(point, a)] for point in rest)
    normal = [u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)]
    values = [sum(n * x for n, x in zip(normal, last)) for last in (w, rest[2])]
    return [(value > 0) - (value < 0) for value in values]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_signs_are_exact(device, dtype):
    count, reach = 150, 120 if dtype == torch.float32 else 1000

    def powers(*shape):
        return torch.randint(-reach, reach, shape).to(dtype).exp2()

    flat = torch.randn(count, 4, 3, dtype=dtype)
    flat[:, 3] = flat[:, 0] + 0.3 * (flat[:, 1] - flat[:, 0]) + 0.6 * (flat[:, 2] - flat[:, 0])
    parallel = torch.cat([flat[:, :3], flat[:, 1:2] - flat[:, :1]], 1)
    lattice = torch.randint(-1, 2, (count, 4, 3)).to(dtype)
    wild = torch.randn(count, 4, 3, dtype=dtype).sign() * (1 + torch.rand(count, 4, 3, dtype=dtype))
    wild = wild * powers(count, 4, 3)
    diagonal = wild[..., [0, 0, 2]]
    nudged = diagonal.clone()
    nudged[:, 3, 0] = nudged[:, 3, 0].nextafter(nudged.new_zeros(()))
    mixed = lattice * powers(count, 4, 1)
    cases = (
        flat,
        parallel,
        lattice,
        lattice * 0.1 + 0.7,
        flat * powers(count, 1, 1),
        wild,
        diagonal,
        nudged,
        mixed,
    )
    points = torch.cat(cases)
    points = points.where(points.abs() >= torch.finfo(dtype).tiny, 0)  # A GPU flushes these.
    signs = torch.empty(len(points), 2, dtype=torch.int32)
    with backend.active(device) as active:
        launch(active, orientations, dtype, (), points, signs)
    assert signs.tolist() == [exact_signs(case) for case in points.tolist()]
    assert signs.unique(return_counts=True)[1].min() > count
