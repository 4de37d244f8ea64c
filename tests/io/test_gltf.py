"""Each rule of glTF 2.0 that says where a vertex is, or whether it is drawn."""

import base64
import json
import struct
import warnings

import numpy as np
import pytest
import trimesh

from geomtaichi.io import load_mesh, load_points, save_mesh
from geomtaichi.io.load import load_geometry
from tests.support import file_cases
from tests.support.file_cases import FAR, noisy_sphere

pytestmark, write = file_cases.STRICT, file_cases.write

CORNERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]], "<f4")
QUARTER_TURN = [0, 0, 0.5**0.5, 0.5**0.5]  # About z.


class File:
    """A file that draws one triangle, to be changed by a test."""

    def __init__(self, write):
        self.write, self.body, self.node, self.part = write, b"", {"mesh": 0}, {}
        self.json = {"asset": {"version": "2.0"}, "scenes": [{"nodes": [0]}], "nodes": [self.node]}
        self.json |= {"meshes": [{"primitives": [self.part]}], "accessors": [], "bufferViews": []}
        self.part["attributes"] = {"POSITION": self.accessor(CORNERS)}

    def view(self, array, **more):
        self.json["bufferViews"].append(
            {"buffer": 0, "byteOffset": len(self.body), "byteLength": array.nbytes, **more}
        )
        self.body += array.tobytes() + bytes(-array.nbytes % 4)
        return len(self.json["bufferViews"]) - 1

    def accessor(self, values, dtype="<f4", **more):
        array = np.array(values, dtype).reshape(len(values), -1)
        kind = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}[array.shape[1]]
        code = {"b": 5120, "B": 5121, "h": 5122, "H": 5123, "I": 5125, "f": 5126}[array.dtype.char]
        accessor = {"bufferView": self.view(array), "componentType": code, "count": len(array), "type": kind}
        self.json["accessors"].append(accessor | more)
        return len(self.json["accessors"]) - 1

    def sparse(self, rows, values):
        indices = {"bufferView": self.view(np.array(rows, "<u2")), "componentType": 5123}
        return {
            "count": len(rows),
            "indices": indices,
            "values": {"bufferView": self.view(np.array(values, "<f4"))},
        }

    def path(self, uri=None):
        buffer = {"byteLength": len(self.body)} | ({"uri": uri} if uri else {})
        text = json.dumps({"buffers": [buffer]} | self.json).encode()
        if uri:
            return self.write("gltf", text)
        text += b" " * (-len(text) % 4)
        chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(self.body), b"BIN")
        return self.write(
            "glb", b"glTF" + struct.pack("<II", 2, 12 + len(chunks + self.body)) + chunks + self.body
        )

    def draws(self, expected):
        verts, faces = load_mesh(self.path())
        np.testing.assert_allclose(
            verts[faces].numpy().reshape(-1, 3), np.reshape(expected, (-1, 3)), atol=1e-6
        )


@pytest.fixture
def file(write):
    return File(write)


def test_glb_keeps_a_far_origin_and_warns_of_rounding(tmp_path):
    verts, faces = noisy_sphere()
    with pytest.warns(UserWarning, match="only float32"):
        save_mesh(tmp_path / "far.glb", verts + FAR, faces)
    assert (load_mesh(tmp_path / "far.glb").verts - FAR - verts).abs().max() < 1e-7


def test_glb_scene_transforms(write):
    box, scene = trimesh.creation.box(), trimesh.Scene()
    shift, mirror = trimesh.transformations.translation_matrix([5, 0, 0]), np.diag([-2.0, 1, 1, 1])
    scene.add_geometry(box, node_name="parent", geom_name="box", transform=shift)
    scene.graph.update("child", "parent", matrix=mirror @ shift, geometry="box")
    verts, faces = load_mesh(write("glb", scene.export(file_type="glb")))
    assert len(verts) == 16 and verts[:, 0].unique().tolist() == [-6, -4, 4.5, 5.5]
    assert trimesh.Trimesh(verts, faces).volume == pytest.approx(1 + 2)


@pytest.mark.parametrize("dtype", ["i1", "u1", "<i2", "<u2"])
@pytest.mark.parametrize("normalized", [False, True])
def test_quantised_positions(file, dtype, normalized):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    padded = [[low, 0, 0, 7], [high, 0, 0, 7], [0, high, 0, 7]]
    file.part["attributes"]["POSITION"] = file.accessor(padded, dtype, type="VEC3", normalized=normalized)
    file.json["bufferViews"][-1]["byteStride"] = 4 * np.dtype(dtype).itemsize
    file.json["extensionsRequired"] = ["KHR_mesh_quantization", "KHR_texture_basisu", "KHR_materials_unlit"]
    file.json["extensionsRequired"] += ["KHR_technique_webgl", "KHR_techniques_webgl"]
    file.draws([[-(low < 0), 0, 0], *CORNERS[1:]] if normalized else np.array(padded)[:, :3])


def test_interleaved_positions(file):
    file.part["attributes"]["POSITION"] = file.accessor(
        np.insert(CORNERS, 0, 9, 1), type="VEC3", byteOffset=4
    )
    file.json["bufferViews"][-1]["byteStride"] = 16
    file.draws(CORNERS)


def test_sparse_positions(file):
    file.json["accessors"][0]["sparse"] = file.sparse([2], [[0, 5, 0]])
    file.draws([[0, 0, 0], [1, 0, 0], [0, 5, 0]])
    del file.json["accessors"][0]["bufferView"]
    file.draws([[0, 0, 0], [0, 0, 0], [0, 5, 0]])


def test_a_node_scales_then_turns_then_shifts(file):
    file.node |= {"scale": [2, 3, 1], "rotation": QUARTER_TURN, "translation": [0, 0, 5]}
    file.draws([[0, 0, 5], [0, 2, 5], [-3, 0, 5]])
    file.json["nodes"].append({"children": [0], "matrix": [-1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 10, 0, 0, 1]})
    file.json["scenes"][0]["nodes"] = [1]
    file.draws([[13, 0, 5], [10, 2, 5], [10, 0, 5]])


def test_default_morph_weights(file):
    file.part["targets"] = [
        {"POSITION": file.accessor([[0, 0, 2]] * 3)},
        {"POSITION": file.accessor(CORNERS)},
    ]
    file.json["accessors"][-1] |= {"sparse": file.sparse([0], [[4, 0, 0]])}
    del file.json["accessors"][-1]["bufferView"]
    file.draws(CORNERS)
    file.json["meshes"][0]["weights"] = [0.5, 0]
    file.draws(np.add(CORNERS, [0, 0, 1]))
    file.node["weights"] = [0, -1]
    file.draws([[-4, 0, 0], *CORNERS[1:]])


def test_a_skin_follows_its_joints_and_not_its_node(file):
    file.node |= {"skin": 0, "translation": [100, 0, 0]}
    file.json["nodes"] += [{"translation": [0, 0, 1], "children": [2]}, {"rotation": QUARTER_TURN}]
    back = np.eye(4)
    back[3, 0] = -1  # By columns.
    file.json["skins"] = [{"joints": [1, 2], "inverseBindMatrices": file.accessor([np.eye(4), back])}]
    for i, weights in enumerate([[255, 0, 51], [0, 255, 204]]):
        file.part["attributes"] |= {
            f"JOINTS_{i}": file.accessor([[i, 0, 0, 0]] * 3, "u1"),
            f"WEIGHTS_{i}": file.accessor([[weight, 0, 0, 0] for weight in weights], "u1", normalized=True),
        }
    file.draws([[0, 0, 1], [0, 0, 1], 0.2 * np.array([0, 1, 1]) + 0.8 * np.array([-1, -1, 1])])


def test_instances(file):
    attributes = {
        "TRANSLATION": file.accessor([[0, 0, 1], [0, 0, 2]]),
        "ROTATION": file.accessor([[0, 0, 0, 32767], [0, 0, 23170, 23170]], "<i2", normalized=True),
        "SCALE": file.accessor([[1, 1, 1], [-1, 1, 1]]),
    }
    file.node |= {"scale": [1, 1, 10], "extensions": {"EXT_mesh_gpu_instancing": {"attributes": attributes}}}
    file.draws([[0, 0, 10], [1, 0, 10], [0, 1, 10], [-1, 0, 20], [0, -1, 20], [0, 0, 20]])


def test_only_the_default_scene_and_its_visible_nodes_are_drawn(file):
    hidden = {"extensions": {"KHR_node_visibility": {"visible": False}}, "mesh": 0, "children": [3]}
    file.json["nodes"] += [
        {"mesh": 0, "translation": [1, 1, 1]},
        hidden,
        {"mesh": 0},
        {"mesh": 0, "scale": [0] * 3},
    ]
    file.json["scenes"].append({"nodes": [1, 2, 4]})
    file.draws(CORNERS)
    file.json["scene"] = 1
    file.draws(CORNERS + 1)
    del file.json["scene"], file.json["scenes"]
    file.draws([CORNERS, CORNERS + 1])
    del file.json["nodes"]
    file.draws(CORNERS)


@pytest.mark.parametrize(
    ("mode", "indices", "faces"),
    [
        (4, [3, 1, 2], [[3, 1, 2]]),
        (5, None, [[0, 1, 2], [1, 3, 2]]),
        (6, [0, 1, 3, 2], [[0, 1, 3], [0, 3, 2]]),
    ],
)
def test_modes(file, mode, indices, faces):
    file.part |= {"mode": mode, "attributes": {"POSITION": file.accessor([*CORNERS, [1, 1, 0]])}}
    if indices:
        file.part["indices"] = file.accessor(indices, "u1")
    assert load_mesh(file.path()).faces.tolist() == faces


def test_only_indexed_points_are_drawn(file):
    file.part |= {"mode": 0, "indices": file.accessor([2, 1], "u1")}
    assert np.array_equal(load_points(file.path()), CORNERS[[2, 1]])


@pytest.mark.parametrize("part", [{"attributes": {"NORMAL": 0}}, {"attributes": {"POSITION": 0}, "mode": 3}])
def test_parts_with_no_surface_are_left_out(file, part):
    file.json["meshes"][0]["primitives"].insert(0, part)
    with pytest.warns(UserWarning, match="left out"):
        file.draws(CORNERS)


def test_buffers_are_embedded_or_beside_the_file(file, tmp_path):
    (tmp_path / "data").mkdir()
    (beside := tmp_path / "data" / "a b.bin").write_bytes(file.body)
    embedded = "data:application/gltf-buffer;base64," + base64.b64encode(file.body).decode()
    for uri in embedded, "data/a%20b.bin", "./data\\a b.bin":
        assert np.array_equal(load_mesh(file.path(uri)).verts, CORNERS)
    for uri in (
        "https://example.invalid/a.bin",
        beside.as_uri(),
        str(beside),
        f"%2e%2e/{tmp_path.name}/data/a b.bin",
    ):
        with pytest.raises(ValueError, match="must be embedded, or lie in"):
            load_mesh(file.path(uri))
    with pytest.raises(ValueError, match=r"'gone\.bin' is not beside it"):
        load_mesh(file.path("gone.bin"))


POSITIONS = {"type": "VEC3", "componentType": 5126, "count": 9_000_000}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "compressed with KHR_draco"),
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "compressed with EXT_meshopt"),
        ({"extensionsRequired": ["ACME_warp"]}, "extension ACME_warp"),
        ({"extensions": {"CESIUM_RTC": {"center": [1, 2, 3]}}}, "extension CESIUM_RTC"),
        ({"asset": {"version": "1.0"}}, "glTF 1.0"),
        ({"buffers": [{"byteLength": 10**12}]}, "buffer 0 is truncated"),
        ({"accessors": [POSITIONS]}, "no data"),
        ({"accessors": [POSITIONS], "extensionsUsed": ["KHR_draco_mesh_compression"]}, "KHR_draco"),
        ({"accessors": [POSITIONS | {"bufferView": 0}]}, "does not hold the 9000000 values"),
        ({"accessors": [POSITIONS | {"bufferView": 0, "type": "VEC2"}]}, "VEC3 is needed"),
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "trees"),
        ({"nodes": [{"mesh": -1}]}, "not negative"),
        ({"nodes": [{"mesh": 0, "scale": [2]}]}, "3 numbers"),
        ({"nodes": [{"mesh": 0, "matrix": [1, 0, 0, 5, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]}]}, "columns"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(file, change, cause):
    file.json |= change
    with pytest.raises(ValueError, match=rf"file\.glb: .*{cause}"):
        load_mesh(file.path())


def test_any_wrong_value_in_the_json_loads_or_raises_a_value_error(file):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    file.json["accessors"][0]["sparse"] = file.sparse([2], [[0, 5, 0]])
    file.part |= {"indices": file.accessor([0, 1, 2], "u1"), "targets": [{"POSITION": 0}], "mode": 4}
    file.part["attributes"] |= {"NORMAL": 0, "COLOR_0": 0, "JOINTS_0": file.accessor([[0] * 4] * 3, "u1")}
    file.part["attributes"]["WEIGHTS_0"] = file.accessor([[0.25] * 4] * 3)
    file.node |= {"weights": [1], "rotation": QUARTER_TURN.copy(), "children": [1], "skin": 0}
    instances = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 0}}}
    file.json["nodes"].append({"mesh": 0, "extensions": instances})
    file.json |= {"skins": [{"joints": [1]}], "scene": 0, "extensionsRequired": ["KHR_mesh_quantization"]}
    assert len(load_mesh(file.path()).faces) == 4
    warnings.simplefilter("ignore", UserWarning)
    for holder, key in [*places(file.json)]:
        right = holder[key]
        for holder[key] in None, -1, 0, 1.5, 10**30, "a", [], [[1]], {}:
            try:
                verts, faces, _ = load_geometry(file.path(), everything=True)
            except ValueError as error:
                assert "file.glb: " in str(error)
            else:
                assert verts.isfinite().all() and (faces is None or faces.max() < len(verts))
        holder[key] = right
