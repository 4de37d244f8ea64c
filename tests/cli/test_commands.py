import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trimesh

import geomtaichi as gt

DOLPHIN, SCAN = gt.samples.path("dolphin"), gt.samples.path("dolphin_scan")


@pytest.mark.parametrize("source", ["sphere:2", "ball.obj"])
def test_fit(run, source):
    status, out, err = run(f"fit {source} egg.ply -o out.obj --json --steps 10")
    report, fitted = json.loads(out), gt.load_mesh("out.obj")
    assert (status, err) == (0, "") and report["converged"] and report["relative_error"] < 3e-3
    assert gt.point_face_distance(fitted.verts, *gt.load_mesh("egg.ply")).mean() < 0.01
    assert gt.point_face_distance(gt.load_points("egg.ply"), *fitted).max() < 0.02


@pytest.mark.parametrize("level", [None, 2], ids=["cloud", "mesh"])
def test_reconstruct_carries_colours(run, level):
    verts, faces = gt.ico_sphere(level or 4)
    colors = (127 + 127 * verts).round().byte().numpy()
    source = (
        trimesh.Trimesh(verts, faces, vertex_colors=colors) if level else trimesh.PointCloud(verts, colors)
    )
    source.export("coloured.ply")
    status, out, _ = run("reconstruct coloured.ply -o out.ply --edge-length 0.1 --json")
    report, mesh = json.loads(out), trimesh.load("out.ply")
    assert status == 0 and mesh.is_watertight and (report["pieces"], report["faces"]) == (1, len(mesh.faces))
    assert mesh.edges_unique_length.mean() == pytest.approx(0.1, rel=0.15) and report["error"] < 0.01
    assert abs(mesh.visual.vertex_colors[:, :3] - (127 + 127 * mesh.vertices)).max() < 8


def test_fit_crosses_itself_only_if_allowed(run):
    gt.save_mesh("sheet.ply", torch.rand(2000, 3) * torch.tensor([1, 1, 0.002]))
    for flag in "", "--allow-intersections":
        run(f"fit sphere:2 sheet.ply -o out.ply --steps 10 {flag}")
        assert (len(gt.self_intersections(*gt.load_mesh("out.ply"))) > 0) == bool(flag)


def test_register_and_its_report_as_the_next_start(run):
    status, out, err = run("register -o moved.csv --json", SCAN, DOLPHIN)
    transform = torch.tensor(json.loads(out)["transform"])
    assert (status, err) == (0, "") and (transform - gt.samples.dolphin_scan_pose()).abs().max() < 2e-3
    assert gt.point_face_distance(gt.load_points("moved.csv"), *gt.samples.dolphin()).mean() < 0.002
    Path("pose.json").write_text(out)
    assert "converged       yes" in run("register --initial pose.json", SCAN, DOLPHIN)[1]
    Path("turn.txt").write_text("# half a turn\n-1 0 0 0\n0 1 0 0\n0 0 -1 0\n0 0 0 1\n")
    status, out, err = run("register --initial turn.txt", SCAN, DOLPHIN)
    assert (
        status == 3
        and "converged       no" in out
        and "status          converged" not in out
        and "warning" in err
    )
    assert "--starts features" in err
    assert "converged       yes" in run("register --initial turn.txt --starts features", SCAN, DOLPHIN)[1]


def test_distance_between_clouds_is_exact(run):
    Path("a.xyz").write_text("0 0 0\n")
    Path("b.xyz").write_text("1 0 0\n0 3 0\n")
    expected = {"mean": 1.5, "rms": 3**0.5, "chamfer": 6, "hausdorff": 3, "source_mean": 1, "source_rms": 1}
    expected |= {"source_max": 1, "target_mean": 2, "target_rms": 5**0.5, "target_max": 3}
    assert json.loads(run("distance a.xyz b.xyz --json")[1]) == pytest.approx(expected)
    assert "hausdorff       3\n" in run("distance a.xyz b.xyz")[1]


def test_distance_between_meshes_is_over_their_surfaces(run):
    for side in 2, 4:
        trimesh.creation.box([side] * 3).export(f"{side}.stl")
    report = json.loads(run("distance 2.stl 4.stl --json")[1])
    assert report["source_mean"] == pytest.approx(1) and report["hausdorff"] == pytest.approx(3**0.5)
    assert report["target_rms"] == pytest.approx((4 / 3) ** 0.5, rel=2e-3)
    assert json.loads(run("distance egg.ply egg.ply --json --samples 100")[1])["hausdorff"] < 1e-12


@pytest.mark.parametrize(
    "words", ["fit -o out.obj --steps 5 ball.obj", "register cloud.xyz", "distance cloud.xyz"]
)
def test_plot_and_progress(run, words, monkeypatch):
    image = pytest.importorskip("matplotlib.image")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status, out, err = run(f"{words} egg.ply --plot out.png")
    assert status == (3 if "converged       no" in out else 0) and "100%" in err
    assert (image.imread("out.png")[..., :3] < 0.9).any(-1).mean() > 0.01
    assert "%" not in run(f"{words} egg.ply --quiet")[2]


def test_warnings_take_one_line_each(run):
    verts, faces = gt.ico_sphere(2, dtype=torch.float64)
    gt.save_mesh("far.ply", verts + 1e6, faces)
    status, _, err = run("fit sphere:1 far.ply -o out.glb")
    assert status == 0 and err and all(line.startswith("geomtaichi: warning: ") for line in err.splitlines())


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("fit sphere egg.ply", 2, "--output"),
        ("fit sphere gone.obj -o old.obj", 1, "gone.obj: No such file"),
        ("fit sphere empty.ply -o old.obj", 1, "empty.ply: the file is empty"),
        ("fit cloud.xyz egg.ply -o old.obj", 1, "only a mesh"),
        ("fit sphere egg.ply -o old.obj --steps 0", 1, "steps must be at least 1"),
        ("reconstruct egg.ply -o old.obj --edge-length 0.1 --faces 100", 1, "not both"),
        ("fit sphere gone.obj -o out.xyz", 1, "cannot hold a mesh"),
        ("fit sphere gone.obj -o nowhere/out.obj", 1, "there is no folder"),
        ("fit sphere gone.obj -o old.obj --plot out.obj", 1, "kind of picture"),
        ("register ball.obj egg.ply -o old.obj --initial cloud.xyz", 1, "16 numbers"),
        ("distance ball.obj egg.ply --device meta", 1, "not available"),
        ("distance ball.obj egg.ply --samples 0", 1, "--samples must be at least 1"),
    ],
)
def test_errors_take_one_line_and_damage_nothing(run, words, status, message):
    Path("old.obj").write_text("kept")
    Path("empty.ply").touch()
    before = set(Path().iterdir())
    found, out, err = run(words)
    assert (found, out, err.count("\n")) == (status, "", 1) and message in err
    assert Path("old.obj").read_text() == "kept" and set(Path().iterdir()) == before


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (OSError("disk full"), 1)])
def test_a_late_failure_keeps_the_output(run, monkeypatch, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(gt.plot, "save", fail)
    before = Path("ball.obj").read_bytes()
    assert run("fit ball.obj egg.ply -o ball.obj --steps 2 --plot out.png")[0] == status
    assert Path("ball.obj").read_bytes() == before


def test_as_a_module(run):
    words = [sys.executable, "-m", "geomtaichi", "distance", "gone.obj", "egg.ply"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "geomtaichi: error: gone.obj: No such file or directory\n"
