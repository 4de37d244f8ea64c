"""Race `self_intersections` against CGAL and `mesh_distance` against FCL, builds included, and check that
they agree. Needs libigl and python-fcl."""

import argparse
import math
from functools import partial

import fcl
import igl.copyleft.cgal
import torch

import geomtaichi as gt
import inputs
from geomtaichi import intersections, mesh_distance, self_intersections
from run import hardware
from timing import ms, race, table


def centred(mesh: gt.Mesh) -> gt.Mesh:
    low, high = inputs.bounds(mesh)
    return gt.Mesh((mesh.verts - (low + high) / 2) / (high - low).max(), mesh.faces)


def moved(mesh: gt.Mesh, *offset: float) -> gt.Mesh:
    return gt.Mesh(mesh.verts.roll(1, -1) + torch.tensor(offset), mesh.faces)


def noisy(mesh: gt.Mesh) -> gt.Mesh:
    """With noise of a quarter of the mean edge."""
    edge = (mesh.verts[mesh.faces[:, 0]] - mesh.verts[mesh.faces[:, 1]]).norm(dim=-1).mean()
    return gt.Mesh(mesh.verts + 0.25 * edge * torch.randn_like(mesh.verts), mesh.faces)


def cgal_within(verts, faces):
    return igl.copyleft.cgal.remesh_self_intersections(verts, faces, detect_only=True, cutoff=10**9)[2]


def cgal_between(*meshes):
    return igl.copyleft.cgal.intersect_other(*meshes, detect_only=True, cutoff=10**9)[0]


def fcl_distance(*meshes) -> float:
    objects = []
    for verts, faces in meshes[:2], meshes[2:]:
        model = fcl.BVHModel()
        model.beginModel(len(verts), len(faces))
        model.addSubModel(verts, faces)
        model.endModel()
        objects.append(fcl.CollisionObject(model))
    return fcl.distance(*objects)


def same_pairs(ours, theirs) -> str:
    if ours.tolist() != sorted(theirs.tolist()):
        raise SystemExit(f"our {len(ours):,} pairs are not CGAL's {len(theirs):,}")
    return f"the same {len(ours):,} pairs"


def same_distance(ours, theirs: float) -> str:
    if not math.isclose(float(ours.distance), theirs, abs_tol=1e-6):
        raise SystemExit(f"our distance {float(ours.distance)} is not FCL's {theirs}")
    return f"both {theirs:.5f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", help="a mesh file (default: the dolphin, subdivided twice)")
    parser.add_argument("--small", help="another (default: the dolphin)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    dolphin = gt.samples.dolphin()
    large = gt.load_mesh(args.large, dtype=torch.float32) if args.large else inputs.subdivided(dolphin, 2)
    small = gt.load_mesh(args.small, dtype=torch.float32) if args.small else dolphin
    large, small = centred(large), centred(small)
    within = (
        self_intersections,
        "CGAL",
        cgal_within,
        lambda a, b: same_pairs(a, torch.tensor(b).sort().values),
    )
    between = intersections, "CGAL", cgal_between, same_pairs
    distance = mesh_distance, "FCL", fcl_distance, same_distance
    cases = [
        (within, "large", large),
        (within, "large, noisy", noisy(large)),
        (within, "small", small),
        (within, "small, noisy", noisy(small)),
        (between, "small through large", (*moved(small, 0.2, 0.05, 0), *large)),
        (distance, "small beside large", (*moved(small, 1.05, 0, 0), *large)),
        (distance, "large beside large", (*moved(large, 1.05, 0, 0), *large)),
        (distance, "small beside small", (*moved(small, 1.05, 0, 0), *small)),
        (distance, "large through large", (*moved(large, 0.2, 0.05, 0), *large)),
    ]
    rows = []
    for (ours, peer, theirs, agreement), name, tensors in cases:
        own = [tensor.to(args.device) for tensor in tensors]
        arrays = [(tensor.double() if tensor.is_floating_point() else tensor).numpy() for tensor in tensors]
        agreed = agreement(ours(*own), theirs(*arrays))
        contenders = {"ours": partial(ours, *own), peer: partial(theirs, *arrays)}
        own_time, peer_time = race(contenders, args.rounds, warm=True).values()
        rows.append(
            [
                f"`{ours.__name__}`, {name}",
                ms(own_time),
                f"{peer} {ms(peer_time)}",
                f"{peer_time / own_time:.1f}",
                agreed,
            ]
        )
    print(f"{hardware(args.device)}; meshes of {len(large.faces):,} and {len(small.faces):,} faces\n")
    print(table(["Work", "Ours, ms", "Peer, ms", "Ratio", "Results"], rows))


if __name__ == "__main__":
    main()
