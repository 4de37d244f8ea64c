"""Small inputs whose answers come from exact arithmetic."""

import json

import pytest
import torch

import geomtaichi as gt
from tests.support import DATA

CASES = json.loads((DATA / "cases.json").read_text())


@pytest.mark.parametrize("case", [c for c in CASES if c["op"] != "chamfer"], ids=lambda case: case["name"])
def test_case(case, device):
    def get(name):
        return torch.tensor(case[name], dtype=getattr(torch, case["dtype"]), requires_grad=True)

    if case["op"] == "knn":
        inputs = get("p1"), get("p2")
        got = gt.knn(*inputs, case["K"], squared=True).distance
        expected = [[float(x) for x in row] for row in case["expected"]]
    else:
        inputs, faces, expected = (get("points"), get("verts")), torch.tensor(case["faces"]), case["expected"]
        signed = case["op"] == "signed"
        got = (
            gt.signed_distance(*inputs, faces)
            if signed
            else gt.point_face_distance(*inputs, faces, squared=True)
        )
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(got.double(), expected, rtol=case["rtol"], atol=case["atol"])
    assert all(g.isfinite().all() for g in torch.autograd.grad(got.sum(), inputs))
