import sys

import matplotlib
import numpy as np
import pytest
import torch

matplotlib.use("Agg")
import matplotlib.pyplot as plt

import geomtaichi as gt
from geomtaichi import plot
from geomtaichi.mesh.primitives import ico_sphere

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

FRONT = (0, -90)  # From -y: x is to the right and z is up.


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def pixels(ax):
    ax.figure.canvas.draw()
    return np.array(ax.figure.canvas.buffer_rgba())[::-1, :, :3].astype(int)


def color_at(ax, right, up):
    image = pixels(ax)
    x, y = ax.transData.transform((right, up)).astype(int)
    return image[y, x]


@pytest.mark.parametrize("x", [-0.8, 0.8])
@pytest.mark.parametrize("in_front", [True, False])
def test_a_large_slanted_face_and_a_point_hide_each_other(x, in_front):
    verts = torch.tensor([[-1.0, -1, -1], [1, 1, -1], [0, 0, 1]])
    point = torch.tensor([[x, x + (-0.1 if in_front else 0.1), -0.9]])
    red, _, blue = color_at(plot.show(verts, torch.tensor([[0, 1, 2]]), points=point, view=FRONT), x, -0.9)
    assert (red > blue) == in_front


@pytest.mark.parametrize(("up", "axis"), [("x", 0), ("y", 1), ("z", 2)])
def test_up_axis_points_up(up, axis):
    verts, faces = ico_sphere(2)
    verts[:, axis] *= 3
    ax = plot.show(verts, faces, values=verts[:, axis], up=up, view=FRONT, cmap="gray")
    assert ax.get_ylim() == pytest.approx((-3.12, 3.12), abs=0.01)
    assert color_at(ax, 0, 2.5)[0] > color_at(ax, 0, -2.5)[0] + 100


def test_limits_give_equal_colours_side_by_side():
    points = torch.tensor([[0.0, 0, 0], [1, 0, 1]])
    _, axes = plt.subplots(1, 2, dpi=200)
    for ax, other, colorbar in zip(axes, (0.0, 9.0), (False, "error")):
        values = torch.tensor([1.0, other])
        plot.show(points, values=values, ax=ax, view=FRONT, limits=(0, 4), colorbar=colorbar, title="fit")
        assert np.abs(color_at(ax, 0, 0) - plt.cm.viridis(0.25, bytes=True)[:3]).max() <= 1
        assert ax.get_title() == "fit"
    (bar,) = axes[1].child_axes
    assert not axes[0].child_axes and bar.get_xlim() == (0, 4) and bar.get_xlabel() == "error"


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1, 5e6)])
def test_picture_does_not_depend_on_units_winding_or_grad(scale, offset):
    verts, faces = ico_sphere(2, dtype=torch.float64)
    moved = (verts * scale + offset).requires_grad_()
    assert np.abs(pixels(plot.show(moved, faces.flip(1))) - pixels(plot.show(verts, faces))).mean() < 0.1


def test_padding_and_non_finite_points_are_left_out():
    verts, faces = ico_sphere(2)
    padded = torch.cat([faces, torch.full((2, 3), -1)])
    broken = torch.tensor([[torch.nan, 0, 0], [0, torch.inf, 0]])
    assert (pixels(plot.show(verts, padded, points=broken)) == pixels(plot.show(verts, faces))).all()


def test_non_finite_values_are_grey_and_outside_the_limits():
    points = torch.tensor([[0.0, 0, 0], [1, 0, 1], [2, 0, 1]])
    ax = plot.show(points, values=torch.tensor([torch.inf, 1, 2]), view=FRONT)
    assert color_at(ax, 0, 0).tolist() == pytest.approx([178] * 3, abs=1)
    assert ax.child_axes[0].get_xlim() == (1, 2)


def test_no_points_and_one_point():
    assert (pixels(plot.show(torch.zeros(0, 3))) == 255).all()
    assert (pixels(plot.show(torch.ones(1, 3), values=torch.zeros(1), colorbar=False)) < 255).any()


def test_bad_arguments():
    verts, faces = ico_sphere()
    with pytest.raises(ValueError, match=r"values must have shape \(12\)"):
        plot.show(verts, faces, values=torch.zeros(20))
    with pytest.raises(ValueError, match="faces must lie in"):
        plot.show(verts, faces + 1)
    with pytest.raises(TypeError, match="points must be"):
        plot.show(verts, point_values=torch.zeros(3))
    with pytest.raises(ValueError, match="2-D axes"):
        plot.show(verts, ax=plt.figure().add_subplot(projection="3d"))


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        plot.show(*ico_sphere())


def test_save(tmp_path):
    plot.show(*ico_sphere())
    plot.save(tmp_path / "a.PNG")
    assert plt.imread(tmp_path / "a.PNG").std() > 0.1
    (tmp_path / "a.txt").write_text("keep")
    with pytest.raises(ValueError, match="txt"):
        plot.save(tmp_path / "a.txt")
    assert (tmp_path / "a.txt").read_text() == "keep"


def test_a_view_of_a_mesh_and_a_cloud():
    pytest.importorskip("plotly")
    verts, faces = gt.ico_sphere(1)
    padded = gt.Mesh(verts.requires_grad_(), torch.cat([faces, faces[:2] * 0 - 1]))
    mesh, cloud = gt.plot.view(padded, 2 * verts, values=verts[:, 0], names=["a<b>", "scan"]).data
    assert np.array_equal(mesh.k, faces[:, 2]) and np.array_equal(mesh.intensity, verts[:, 0].detach())
    assert mesh.name == "a&lt;b&gt;" and np.array_equal(cloud.z, 2 * verts[:, 2].detach())
