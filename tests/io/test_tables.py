import numpy as np
import pytest
import torch

from geomtaichi.io import load_points
from tests.support import file_cases
from tests.support.file_cases import TRIANGLE

pytestmark, write = file_cases.STRICT, file_cases.write


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 3e2\n4 5 6.25",
        "1.5, -2, 300\n4, 5, 6.25\n",
        "x;y;z\n1,5;-2;300\n;;\n4;5;6,25\n",
        "1,5 -2 300\n4 5 6,25\n",
        "sep=;\nSurvey 2024\n\nZ (m);X (m);Y (m)\n300;1.5;-2\n6.25;4;5\n",
        '"id","name","x","y","z"\n"1","a, b","1.5","-2","300"\n"2","c # d","4","5","6.25"\n',
        "//nx,ny,nz,X,Y,Z\n0,0,1,1.5,-2,300\n0,0,1,4,5,6.25\n",
        "normal_x,normal_y,normal_z,x,y,z\n0,0,1,1.5,-2,300\n0,0,1,4,5,6.25\n",
        "# id x y z\n7 1.5 -2 300 # first\n8 4 5 6.25\n",
        "Point,Northing,Easting,Elevation\n1,-2,1.5,300\n2,5,4,6.25\n",
        ",0,1,2\n0,1.5,-2,300\n1,4,5,6.25\n",
        "2\ntwo atoms\nC 1.5 -2 300\nH 4 5 6.25\n",
        "x,y,z\nm,m,m\n1.5,-2,300\nx,y,z\n4,5,6.25\n",
        "normal_x,normal_y,normal_z,position_x,position_y,position_z\n0,0,1,1.5,-2,300\n0,0,1,4,5,6.25\n",
        '"Normals:0","Normals:1","Normals:2","Points:0","Points:1","Points:2"\n0,0,1,1.5,-2,300\n0,0,1,4,5,6.25',
        "x,y,height,z\n1.5,-2,7,300\n4,5,7,6.25\n",
        "time,posx,posy,posz\n.1,1.5,-2,300\n.2,4,5,6.25\n",
        "# time xPos yPos zPos\n.1 1.5 -2 300\n.2 4 5 6.25\n",
        "id;x_mm;y_mm;z_mm\n1;1.5;-2;300\n2;4;5;6.25\n",
        "vx vy vz p[0] p[1] p[2]\n0 0 1 1.5 -2 300\n0 0 1 4 5 6.25\n",
        "id x (m) y (m) z (m)\n1 1.5 -2 300\n2 4 5 6.25\n",
        "id,scan_x,scan_y,scan_z\n1,1.5,-2,300\n2,4,5,6.25\n",
        't,x,y,z,note\n"a\n1,1,1,1,b",1.5,-2,300,5" pipe\n# more\nc,4,5,6.25,"d ""e"""\n',
        "t,x,y,z,\n9,1.5,-2,300\n9,4,5,6.25\n",
        "t,x,y,z\n9,1.5,-2,300,\n9,4,5,6.25,\n",
        "t,x,y,z\n9\t1.5\t-2\t300\n9\t4\t5\t6.25\n",
        "Here are x y z in mm\n1.5 -2 300\n4 5 6.25\n",
        '"1,500",-2,300\n4,5,"6,25"\n',
        "1.5,-2,300 # first, of two\n4,5,6.25 # last\n",
        "Pole # 1,1.5,-2,300\nPole # 2,4,5,6.25\n",
        "t,x,y,z # in mm\n9,1.5,-2,300\n9,4,5,6.25\n",
        "t x y z # in mm\n9 1.5 -2 300\n9 4 5 6.25\n",
        "V1,V2,V3\n1.5,-2,300\n4,5,6.25\n",
        "My first scan\n1.5 -2 300\n4 5 6.25\n",
        "color,x,y,z\n#ff0000,1.5,-2,300\nred,4,5,6.25\n",
        "#ff0000 1.5 -2 300\n#123456 4 5 6.25\n",
        '"#000",1.5,-2,300\n"#00ff00ff",4,5,6.25\n',
        "1.5 -2 300\n#123 4 5\n4 5 6.25\n",
        "1\n1.5 -2 300 -120 1 2 3\n1\n4 5 6.25 -80 1 2 3\n",
        'x,y,z,shape\n1.5,-2,300,"a\nb"\n4,5,6.25,""\n',
        pytest.param('x,y,z,shape\n1.5,-2,300,"' + "a," * 100_000 + '"\n4,5,6.25,"#"\n', id="a long cell"),
        pytest.param("#a" + " " * 400_000 + "b\n1.5 -2 300\n4 5 6.25\n", id="a long comment"),
        "1.5,-2,300,scan 1 of 3 in 2021\n4,5,6.25,[ 0.6  0.   0.8 ]\n",
        "N 51 30 26.1 up,1.5,-2,300\nN 51 30 26.2 up,4,5,6.25\n",
        "1.5 -2 300 255,0,0,7\n4 5 6.25 0,0,255,7\n",
        "1,5 -2,0 300,0 255,0,0\n4,0 5,0 6,25 0,0,255\n",
        "  1.5 ,-2 ,  300\n4,   5 , 6.25\n",
        "x,y,z,label\n1.5,-2,300,tip\n4,5,6.25,mean curvature peak\n",
        "total knee,1.5,-2,300\ntotal hip,4,5,6.25\n",
        '1.5 -2 300 ""\n4 5 6.25 "\n',
        "1.5|\N{MINUS SIGN}2|300|\n4|5|6.25|\n",
    ],
)
def test_tables(write, text):
    assert load_points(write("csv", text)).tolist() == [[1.5, -2, 300], [4, 5, 6.25]]


@pytest.mark.parametrize("suffix", ["txt", "pts", "asc"])
def test_other_extensions(write, suffix):
    assert load_points(write(suffix, "2\n1 2 3 -120 9 9 9\n4 5 6 -80 9 9 9\n")).tolist() == [
        [1, 2, 3],
        [4, 5, 6],
    ]


@pytest.mark.parametrize(
    "header",
    [
        "a,b,c,d",
        "time,x,y",
        "nx,ny,nz",
        "lat,lon,alt",
        "x,y,depth,range",
        "x,y,height,elevation",
        "time,acc_x,acc_y,acc_z",
        "x,y,z,X,Y,Z",
        "start_x,start_y,start_z,end_x,end_y,end_z",
        "pos_x,pos_y,pos_z,point_x,point_y,point_z",
        "x,y,height,pos_x,pos_y,pos_z",
        "z,a,b",
        "x1,y1,z1,x2,y2,z2",
        "# t,x,y,w",
        "# time,a b,c,d",
        "#a,b,c,d",
    ],
)
def test_a_header_that_leaves_doubt_is_listed(write, header):
    names = header.lstrip("# ").split(",")
    path = write("csv", header + "\n" + ",".join(f"{i}.5" for i in range(len(names))) + "\n")
    with pytest.raises(ValueError, match=", ".join(map(repr, names)) + ".*columns="):
        load_points(path)
    for columns in names[2::-1], [2, 1, 0], ",".join(names[2::-1]), "2,1,0":
        assert load_points(path, columns=columns).tolist() == [[2.5, 1.5, 0.5]]


ROW = np.arange(400)
RANDOM = np.random.default_rng(0).random((400, 6))
CLOUD, BYTES = RANDOM[:, :3], (255 * RANDOM[:, 3:]).round()
SORTED = CLOUD[CLOUD[:, 0].argsort()]


@pytest.mark.parametrize(
    "first",
    [
        np.roll(ROW, 2),
        np.random.default_rng(0).permutation(ROW),
        ROW // 50,
        1000.5 + 0.013 * ROW,
        0.1 * (ROW // 16),
        0.1 * (ROW % 250),
        -0.1 * ROW,
        1.7e9 + RANDOM[:, 5],
    ],
    ids=["control points", "shuffled", "frames", "time", "bursts", "two runs", "falling", "unordered epoch"],
)
@pytest.mark.parametrize("further", [0, 1, 3])
def test_numbers_and_times_are_not_taken_for_x(tmp_path, first, further):
    np.savetxt(path := tmp_path / "a.txt", np.column_stack([first, CLOUD, BYTES[:, :further]]))
    with pytest.raises(ValueError, match=r"row number or a time.*columns="):
        load_points(path)
    assert np.array_equal(load_points(path, columns=(1, 2, 3), dtype=torch.float64), CLOUD)
    assert np.array_equal(load_points(path, columns=(0, 1, 2), dtype=torch.float64)[:, 0], first)


@pytest.mark.parametrize(
    "columns",
    [
        [CLOUD, RANDOM[:, 3]],
        [SORTED, BYTES],
        [SORTED, BYTES[:, 0]],
        [SORTED, RANDOM[:, 3:]],
        [0.5 * (ROW // 20), 0.5 * (ROW % 20), RANDOM[:, :2]],
        [ROW % 20, ROW // 20, RANDOM[:, :2]],
        [ROW % 40 + RANDOM[:, 3] / 2, CLOUD],
    ],
    ids=["intensity", "sorted rgb", "sorted intensity", "sorted normals", "grid", "whole grid", "scan lines"],
)
def test_ordinary_further_columns_leave_no_doubt(tmp_path, columns):
    np.savetxt(path := tmp_path / "a.txt", table := np.column_stack(columns))
    assert np.array_equal(load_points(path, dtype=torch.float64), table[:, :3])


def test_odd_lines_far_down_a_long_table(write):
    lines = [f"{i}.5;1;2;a\n" for i in range(60_000)]
    text = "".join(["x;y;z;name\n", *lines[:30_000], "# more\n;;;\nx;y;z;name\n", *lines[30_000:]])
    assert load_points(write("csv", text))[:, 0].tolist() == [i + 0.5 for i in range(60_000)]
    with pytest.raises(ValueError, match="line 60005 has 2 columns"):
        load_points(write("csv", text + "1;2\n"))
    with pytest.raises(ValueError, match="one decimal mark"):
        load_points(write("csv", text + "1,234;1;2;a\n" * 60_000))


def test_bad_columns(write):
    path = write("csv", "x,y,z,w\n1,2,3,4\n")
    assert load_points(path, columns=("X", 1, -1)).tolist() == [[1, 2, 4]]
    for columns, cause in [
        (("x", "y"), "three different"),
        (("x", "y", "q"), "no column 'q'; its columns are 'x', 'y', 'z', 'w'"),
        ((0, 1, 4), "no column 4"),
        ((0, 1, "x"), "twice"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load_points(path, columns=columns)
    with pytest.raises(ValueError, match="only in tables"):
        load_points(write("obj", TRIANGLE), columns=(0, 1, 2))


def test_a_label_that_starts_like_a_comment_does_not_vanish_unsaid(write):
    with pytest.warns(UserWarning, match="look like points"):
        assert len(load_points(write("csv", "name,x,y,z\n#P1,1,2,3\nP2,4,5,6\n"))) == 1


def test_numbers_are_read_as_python_reads_them(write):
    words = [
        "1",
        "-0",
        "+2",
        ".5",
        "5.",
        "1e3",
        "-1E-3",
        "1" * 25,
        "0.1234567890123456789",
        "4.9e-324",
        "007",
    ]
    for word in words:
        for suffix, line in ("xyz", f"{word} 0 0\n"), ("obj", f"v {word} 0 0\n"):
            assert load_points(write(suffix, line), dtype=torch.float64)[0, 0] == float(word)
    for word in ["-", "+", ".", "1e", "1-2", "--1", "1.2.3", "0x10", "1_0", "1f", "1/2"]:
        for suffix, line in ("xyz", "{} 0 0\n"), ("obj", "v {} 0 0\n"):
            with pytest.raises(ValueError, match="line 3"):
                load_points(write(suffix, line.format(1) * 2 + line.format(word) + line.format(1) * 4))
