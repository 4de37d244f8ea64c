"""Load time and memory against trimesh, for each format: python benchmarks/files.py [--faces N]

Each reader runs in a process of its own. Time is the median of a few loads, and memory is the most that a
load adds to the process's resident size (Linux only). trimesh is given `process=False`, its fastest setting,
except for STL, where it has to weld the corners as we do.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import trimesh

import geomtaichi as gt
from timing import ms, once, table


def torus(faces: int) -> tuple[np.ndarray, np.ndarray]:
    """Vertices, and quads that make about this many triangles."""
    side = round((faces / 2) ** 0.5)
    i, j = np.indices((side, side)).reshape(2, -1)
    u, v = 2 * np.pi * i / side, 2 * np.pi * j / side
    verts = np.stack([(2 + np.cos(v)) * np.cos(u), (2 + np.cos(v)) * np.sin(u), np.sin(v)], 1)
    steps = (0, 0), (1, 0), (1, 1), (0, 1)
    quads = np.stack([(i + a) % side * side + (j + b) % side for a, b in steps], 1)
    return verts.astype(np.float32), quads


def polygon_ply(verts: np.ndarray, quads: np.ndarray, split_share: float) -> bytes:
    split = np.random.default_rng(0).random(len(quads)) < split_share
    records = [
        b"\3" + quad[:3].tobytes() + b"\3" + quad[[0, 2, 3]].tobytes() if halved else b"\4" + quad.tobytes()
        for quad, halved in zip(quads.astype("<i4"), split)
    ]
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(verts)}"]
    header += [f"property float {axis}" for axis in "xyz"]
    header += [f"element face {len(quads) + split.sum()}", "property list uchar int vertex_indices"]
    return "\n".join([*header, "end_header\n"]).encode() + verts.tobytes() + b"".join(records)


def textured_obj(mesh: trimesh.Trimesh) -> str:
    textured = mesh.copy()
    textured.visual = trimesh.visual.TextureVisuals(uv=mesh.vertices[:, :2] / 6 + 0.5)
    return trimesh.exchange.obj.export_obj(textured, include_normals=True, write_texture=False)


def writers(faces: int) -> dict[str, tuple]:
    verts, quads = torus(faces)
    mesh = trimesh.Trimesh(verts, quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3), process=False)
    return {
        "OBJ": ("obj", lambda: mesh.export(file_type="obj")),
        "OBJ, with texture coordinates and normals": ("obj", lambda: textured_obj(mesh)),
        "PLY, binary": ("ply", lambda: mesh.export(file_type="ply")),
        "PLY, binary, quads": ("ply", lambda: polygon_ply(verts, quads, 0)),
        "PLY, binary, triangles and quads": ("ply", lambda: polygon_ply(verts, quads, 0.5)),
        "PLY, text": ("ply", lambda: mesh.export(file_type="ply", encoding="ascii")),
        "OFF": ("off", lambda: mesh.export(file_type="off")),
        "STL, binary": ("stl", lambda: mesh.export(file_type="stl")),
        "STL, text": ("stl", lambda: mesh.export(file_type="stl_ascii")),
        "GLB": ("glb", lambda: mesh.export(file_type="glb")),
        "XYZ, the vertices": ("xyz", lambda: trimesh.PointCloud(verts).export(file_type="xyz")),
    }


def load(reader: str, path: Path) -> object:
    if reader == "geomtaichi":
        return gt.load_points(path) if path.suffix == ".xyz" else gt.load_mesh(path)
    return trimesh.load(path, process=path.suffix == ".stl", skip_materials=True)


def resident(key: str) -> int:
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(reader: str, path: Path, rounds: int) -> list[float] | None:
    """Seconds and bytes, or None if trimesh refuses the file."""
    torch.zeros(1, dtype=torch.float64).float()
    before = resident("VmRSS")
    try:
        load(reader, path)
    except ValueError:
        if reader == "geomtaichi":
            raise
        return None
    memory = resident("VmHWM") - before
    return [statistics.median(once(lambda: load(reader, path)) for _ in range(rounds)), memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faces", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the rows whose names start with this")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure[0], Path(options.measure[1]), options.rounds)))
        return
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (suffix, write) in writers(options.faces).items():
            if not name.startswith(options.only):
                continue
            path, data = Path(folder, f"mesh.{suffix}"), write()
            path.write_bytes(data.encode() if isinstance(data, str) else data)
            times, memories = [], []
            for reader in "geomtaichi", "trimesh":
                words = [sys.executable, __file__, "--rounds", str(options.rounds), "--measure", reader, path]
                result = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
                times.append(ms(result[0]) if result else "refused")
                memories.append(f"{result[1] / 1e6:,.0f}" if result else "refused")
            rows.append([name, f"{path.stat().st_size / 1e6:.0f}", *times, *memories])
    print(f"{options.faces:,} triangles, against trimesh {trimesh.__version__}\n")
    print(table(["Format", "File, MB", "Ours, ms", "trimesh, ms", "Ours, MB", "trimesh, MB"], rows))


if __name__ == "__main__":
    main()
