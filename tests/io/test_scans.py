"""The formats of scanners and depth cameras."""

import struct
import sys
from io import BytesIO

import numpy as np
import pytest
import torch

from geomtaichi.io import load_mesh, load_points, save_mesh
from geomtaichi.io.load import load_geometry
from geomtaichi.io.save import save_geometry
from tests.support import file_cases
from tests.support.file_cases import FAR, TRIANGLE

pytestmark, write = file_cases.STRICT, file_cases.write

laspy, pypcd4 = pytest.importorskip("laspy"), pytest.importorskip("pypcd4")

POINTS = np.stack([*np.indices((8, 8)).reshape(2, -1), np.full(64, 700)], 1).astype(np.float32) / 4


def saved(save, *arguments, **options):
    save(stream := BytesIO(), *arguments, **options)
    return stream.getvalue()


def pcd(points, encoding="binary"):
    columns = [np.arange(len(points), dtype=np.uint16), *points.T]
    cloud = pypcd4.PointCloud.from_points(columns, ["ring", *"xyz"], [c.dtype for c in columns])
    return saved(cloud.save, pypcd4.Encoding(encoding))


def las(points, point_format, compress):
    cloud = laspy.create(point_format=point_format)
    cloud.header.scales, cloud.header.offsets = [0.001] * 3, FAR.tolist()
    cloud.x, cloud.y, cloud.z = points.T
    return saved(cloud.write, do_compress=compress)


@pytest.mark.parametrize("count", [1, 64])
@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd(write, encoding, count):
    data = pcd(POINTS[:count], encoding)
    assert count == 1 or f"DATA {encoding}\n".encode() in data
    assert np.array_equal(load_points(write("pcd", data)), POINTS[:count])
    for claim in count + 1, 10**12:
        with pytest.raises(ValueError, match=f"does not hold the {claim} points"):
            load_points(write("pcd", data.replace(b"POINTS %d" % count, b"POINTS %d" % claim)))


def test_a_laz_layer_that_claims_gigabytes(write):
    data = bytearray(las(POINTS + FAR.numpy(), 6, True))
    (start,) = struct.unpack_from("<I", data, 96)
    struct.pack_into("<I", data, start + 8 + 30 + 4, 2**30)  # Past the table's place, a point and a count.
    with pytest.raises(ValueError, match="lacks some of its 64 points"):
        load_points(write("laz", data))


def text_pcd(field, size, kind, cell):
    header = f"FIELDS x y z {field}\nSIZE 4 4 4 {size}\nTYPE F F F {kind}\nPOINTS 1\nDATA ascii\n"
    return f"{header}0.1 2 3 {cell}\n"


@pytest.mark.parametrize("alpha", [0, 0x7F, 0xFF])
@pytest.mark.parametrize("written_as", ["f4", "u4", "i4"])
def test_colours_of_a_text_pcd(write, alpha, written_as):
    cell = np.uint32(alpha << 24 | 0x4060C0).view(written_as)
    geometry = load_geometry(write("pcd", text_pcd("rgb", 4, "F", cell)), everything=True)[2]
    assert geometry.take(("red", "green", "blue")).tolist() == [[0x40, 0x60, 0xC0]]


def test_a_colour_written_as_nan_is_not_made_up(write):
    geometry = load_geometry(write("pcd", text_pcd("rgb", 4, "F", "nan")), everything=True)[2]
    assert (geometry.attributes, geometry.unread) == ({}, ["colours"])


def test_float64_pcd_is_text_with_every_digit(write):
    path = write("pcd", text_pcd("stamp", 8, "U", 1700000000123456789))
    save_geometry(path, load_geometry(path, everything=True)[2])
    assert b"DATA ascii" in path.read_bytes()
    assert pypcd4.PointCloud.from_path(path).pc_data.ravel().tolist() == [(0.1, 2, 3, 1700000000123456789)]


def test_las_returns_count_from_one(tmp_path):
    save_mesh(tmp_path / "a.las", torch.tensor(POINTS))
    cloud = laspy.read(tmp_path / "a.las")
    assert {*cloud.return_number} == {*cloud.number_of_returns} == {1}
    assert cloud.header.number_of_points_by_return[0] == len(POINTS)


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize(("point_format", "place"), [(1, "vlrs"), (6, "vlrs"), (6, "evlrs")])
def test_las_keeps_its_coordinate_system(tmp_path, suffix, point_format, place):
    cloud = laspy.create(point_format=point_format)
    cloud.x, cloud.y, cloud.z = POINTS.T
    wkt = point_format >= 6
    number, data = (
        (2112, b'PROJCS["UTM 32N"]\0') if wkt else (34735, struct.pack("<8H", 1, 1, 0, 1, 3072, 0, 1, 25832))
    )
    setattr(cloud, place, laspy.vlrs.vlrlist.VLRList([laspy.VLR("LASF_Projection", number, "", data)]))
    cloud.header.global_encoding.wkt, cloud.header.global_encoding.gps_time_type = wkt, 1
    cloud.write(path := tmp_path / f"a.{suffix}")
    geometry = load_geometry(path, everything=True)[2]
    save_geometry(path, geometry, over_source=True)
    header = laspy.read(path).header
    assert [record.record_data_bytes() for record in header.vlrs.get_by_id("LASF_Projection")] == [data]
    assert header.global_encoding.value == cloud.header.global_encoding.value
    assert header.point_format.id >= 6 if wkt else header.point_format.id < 6
    with pytest.warns(UserWarning, match="coordinate system"):
        save_geometry(tmp_path / "a.ply", geometry)


def test_old_and_untidy_pcd(write):
    text = (
        "# .PCD v.5\r\nVERSION .5\r\nFIELDS x y z\r\nWIDTH 1\r\nHEIGHT 2\r\nDATA ascii\r\n1  2\t3 \r\n4 5 6"
    )
    assert load_points(write("pcd", text)).tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize("point_format", [0, 3, 6, 7, 8, 9, 10])
def test_las(write, suffix, point_format):
    points = POINTS / 2 + FAR.numpy()
    data = las(points, point_format, suffix == "laz")
    assert abs(load_points(write(suffix, data)).numpy() - points).max() < 1e-8
    at = 107 if point_format < 6 else 247  # Where the header counts the points.
    for damaged in data[:-30], data[:at] + struct.pack("<I", 4 * 10**9) + data[at + 4 :]:
        with pytest.raises(ValueError, match="truncated"):
            load_points(write(suffix, damaged))


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1, 0), (100, 1), (1e9, 0)])
def test_saved_las_is_fine_grained(tmp_path, suffix, scale, shift):
    points = scale * torch.rand(100, 3, dtype=torch.float64) + shift * FAR
    save_mesh(tmp_path / f"a.{suffix}", points)
    cloud = laspy.read(tmp_path / f"a.{suffix}")
    assert abs(cloud.xyz - points.numpy()).max() < 3e-9 * scale
    assert cloud.header.are_points_compressed == (suffix == "laz")


@pytest.mark.parametrize(
    ("suffix", "module", "command"), [("pcd", "pypcd4", "pypcd4"), ("laz", "lazrs", "laspy lazrs")]
)
def test_a_missing_library_is_named(write, monkeypatch, suffix, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"`pip install {command}`"):
        load_points(write(suffix, "data"))


@pytest.mark.parametrize(
    "array",
    [
        POINTS,
        POINTS.astype(">f8"),
        POINTS.astype("f2"),
        np.asfortranarray(POINTS),
        POINTS.reshape(8, 8, 3),
        np.hstack([POINTS, POINTS + 1]),
        np.rec.fromarrays([POINTS[:, 2], *POINTS.T], names="intensity,x,y,z"),
    ],
)
def test_npy(write, array):
    points = load_points(write("npy", saved(np.save, array)))
    assert np.array_equal(points, POINTS) and points.is_contiguous()


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (POINTS.T, "each row is a point"),
        (POINTS.reshape(8, 8, 3).T, "each row is a point"),
        (np.ones((48, 32)), "each row is a point"),
        (POINTS[:, :2], "expected points"),
        (POINTS.astype(complex), "real numbers"),
        (POINTS.astype(object), "pickled"),
    ],
)
def test_npy_that_is_no_list_of_points(write, array, cause):
    with pytest.raises(ValueError, match=cause):
        load_points(write("npy", saved(np.save, array)))


@pytest.mark.parametrize("suffix", ["ply", "pcd", "npy", "xyz", "csv"])
def test_pixels_with_no_depth(write, suffix):
    frame = POINTS.copy()
    frame[0], frame[7], frame[9, 2] = np.nan, np.nan, np.inf
    header = "ply\nformat binary_little_endian 1.0\nelement vertex 64\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz") + "end_header\n"
    data = {
        "ply": header.encode() + frame.tobytes(),
        "pcd": pcd(frame),
        "npy": saved(np.save, frame),
        "xyz": saved(np.savetxt, frame).replace(b"nan", b"-nan(ind)"),
        "csv": b"x,y,z,i\n" + saved(np.savetxt, frame, "%g,%g,%g,1").replace(b"nan", b""),
    }
    path = write(suffix, data[suffix])
    with pytest.warns(UserWarning, match="dropped 3 of its 64") as caught:
        assert np.array_equal(load_points(path), np.delete(POINTS, [0, 7, 9], 0)) and len(caught) == 1
    assert np.array_equal(load_points(path, nonfinite="keep"), frame, equal_nan=True)
    with pytest.raises(ValueError, match="point 1 of 64 is not finite"):
        load_points(path, nonfinite="raise")


def test_a_mesh_drops_only_unused_vertices_that_are_not_finite(write):
    text = "v nan nan nan\n" + TRIANGLE + "f 2 3 4\n"
    with pytest.warns(UserWarning, match="dropped 1"):
        assert load_mesh(write("obj", text)).faces.tolist() == [[0, 1, 2]]
    with pytest.raises(ValueError, match="point 1 of 4 is not finite"):
        load_mesh(write("obj", text + "f 1 2 3\n"))
