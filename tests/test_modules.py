"""Whatever keeps a tree or a topology, against every way in which torch writes to a module."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import geomtaichi as gt
from geomtaichi_kernels.tree import reuse
from tests.support import ROOT, reference

POINTS = 2 * torch.arange(60.0).view(20, 3).square().sin()
BOTH = pytest.mark.parametrize("frozen", [False, True])


def mesh(size):
    """Meshes of one shape that differ in their vertices, faces and edges."""
    verts, faces = gt.ico_sphere(1)
    order = torch.arange(42).roll(int(7 * size))
    return gt.Mesh(size * verts[order.argsort()] + size - 1, order[faces])


class Model(torch.nn.Module):
    def __init__(self, verts, faces, frozen):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.mesh, self.cloud = gt.MeshIndex(verts, faces, frozen=frozen), gt.PointIndex(verts, frozen=frozen)
        self.topology = gt.MeshTopology(faces, len(verts))

    def forward(self):
        points = POINTS.to(self.mesh.dtype)
        distances = self.mesh.signed_distance(points) + self.cloud.knn(points).distance[:, 0]
        return self.weight * (distances + gt.edge_loss(self.mesh.verts, self.topology))


def expected(verts, faces):
    points, verts = POINTS.double(), verts.double()
    lengths = (verts[faces] - verts[faces.roll(1, 1)]).square().sum(-1).mean()
    distances = reference.signed_distance(points, verts, faces) + reference.knn(points, verts, 1)[0][:, 0]
    return (distances + lengths).float()


def averaged(model, other):
    average = torch.optim.swa_utils.AveragedModel(model)
    average.module()
    average.update_parameters(other)
    return average.module


def copied(pairs):
    def write(model, other):
        model = copy.deepcopy(model)
        model()
        for ours, theirs in pairs(model, other):
            ours.data.copy_(theirs)  # No version counter sees this.
        return model

    return write


def loaded(assign=False, swap=False, empty=False):
    def write(model, other):
        torch.__future__.set_swap_module_params_on_conversion(swap)
        try:
            model = model.to("meta").to_empty(device="cpu") if empty else model
            model.load_state_dict(other.state_dict(), assign=assign)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
        return model

    return write


def swapped(model, other):
    model = copy.deepcopy(model)
    model()
    for ours, theirs in zip(model.buffers(), other.buffers(), strict=True):
        torch.utils.swap_tensors(ours, theirs.clone())
    return model


WRITES = {
    "averaged": averaged,
    "buffers": copied(lambda a, b: zip(a.buffers(), b.buffers(), strict=True)),
    "own buffers": copied(
        lambda a, b: [
            pair
            for x, y in zip(a.children(), b.children())
            for pair in zip(x.buffers(False), y.buffers(False))
        ]
    ),
    "state_dict": copied(lambda a, b: zip(a.state_dict().values(), b.state_dict().values(), strict=True)),
    "load": loaded(),
    "assign": loaded(assign=True),
    "load by swapping": loaded(swap=True),
    "assign by swapping": loaded(assign=True, swap=True),
    "load into empty": loaded(empty=True),
    "swap": swapped,
}


@BOTH
@pytest.mark.parametrize("write", WRITES)
def test_a_model_answers_for_what_torch_wrote_and_leaves_the_callers_tensors(write, frozen):
    given = mesh(1)
    model = Model(*given, frozen)
    assert_close(model(), expected(*given))
    model = WRITES[write](model, Model(*mesh(2), frozen))
    assert_close(model(), expected(*mesh(2)))
    assert torch.equal(model.topology.edges, gt.mesh_edges(mesh(2).faces))
    assert_close(given, mesh(1), rtol=0, atol=0)


def test_a_frozen_index_keeps_no_part_of_an_assigned_checkpoint():
    model, checkpoint = Model(*mesh(1), True), Model(*mesh(2), True).state_dict()
    model.load_state_dict(checkpoint, assign=True)
    for name in "mesh.verts", "cloud.points", "topology.faces":
        checkpoint[name].zero_()
    assert_close(model(), expected(*mesh(2)))


def test_only_a_frozen_index_outside_a_model_skips_the_comparison(monkeypatch):
    index, compared, same = gt.MeshIndex(*mesh(1), frozen=True), [], reuse._same
    monkeypatch.setattr(reuse, "_same", lambda b, *pairs: compared.append(pairs[0][0]) or same(b, *pairs))
    index.distance(POINTS)
    list(torch.nn.Sequential(index).buffers())
    index.distance(POINTS)
    assert [kept is not None for kept in compared] == [False, True]


@pytest.mark.slow
def test_two_ranks_with_different_meshes(tmp_path, monkeypatch):
    """Copies are buffers like any other, and come from rank 0. The caller's own tensors are left alone."""
    (tmp_path / "ranks.py").write_text(f"""
import sys
import torch
sys.path.insert(0, {str(ROOT)!r})
import geomtaichi as gt

def work(rank, store):
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    points = torch.tensor([[9.0, 0, 0]])

    class Model(torch.nn.Linear):
        def forward(self, x):
            return self.bias + torch.cat([index.distance(x) for index in self.children()])

    model, own, same = Model(1, 1), gt.ico_sphere(1 + rank), gt.ico_sphere(2)
    verts, scaled = own.verts * (1 + rank), same.verts * (1 + rank)
    model.register_buffer("verts", scaled.clone())
    model.borrowed, model.tied = gt.MeshIndex(verts, own.faces), gt.MeshIndex(model.verts, same.faces)
    model.frozen = gt.MeshIndex(scaled, same.faces, frozen=True)
    model(points)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for _ in range(2):
        result = wrapped(points)
        torch.testing.assert_close(result - model.bias, torch.tensor([8.0 - rank, 8, 8]))
        result.sum().backward()
    assert torch.equal(verts, own.verts * (1 + rank)) and torch.equal(scaled, same.verts * (1 + rank))
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, ({(tmp_path / "store").as_uri()!r},), nprocs=2)
""")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    subprocess.run([sys.executable, "ranks.py"], cwd=tmp_path, check=True, timeout=200)


class Obstacle(torch.nn.Module):
    def __init__(self, radius, frozen=False):
        super().__init__()
        verts, faces = gt.ico_sphere(2)
        self.register_buffer("verts", radius * verts)
        self.mesh = gt.MeshIndex(self.verts, faces, frozen=frozen)
        self.cloud = gt.PointIndex(self.verts, frozen=frozen)
        self.topology = gt.MeshTopology(faces, len(verts))

    def forward(self):
        point = self.verts.new_tensor([[3, 0, 0]])
        return torch.cat([self.mesh.distance(point), self.cloud.knn(point).distance[0]])


@BOTH
def test_indexes_follow_their_module(frozen):
    module, checkpoint = copy.deepcopy(Obstacle(1, frozen)).double(), Obstacle(2, frozen).state_dict()
    called = torch.func.functional_call(module, checkpoint, ())
    assert called.tolist() == pytest.approx([1, 1]) and module().tolist() == pytest.approx([2, 2])
    module.load_state_dict(checkpoint)
    assert module().tolist() == pytest.approx([1, 1]) and module.mesh.dtype == torch.float64
    edges = module.to("meta").topology.edges
    assert edges.is_meta and edges.shape == (480, 2)


def test_an_index_stays_tied_to_the_modules_own_buffer():
    module = Obstacle(1)
    module.load_state_dict(Obstacle(2).state_dict())
    derivative = torch.func.grad(
        lambda x: torch.func.functional_call(module, {"verts": x * module.verts}, ()).sum()
    )
    assert module.mesh.verts is module.verts and derivative(torch.tensor(1.0)) == pytest.approx(-4)


def test_a_checkpoint_from_before_indexes_were_modules_loads():
    module, checkpoint = Obstacle(1), {"verts": Obstacle(2).verts}
    module.load_state_dict(checkpoint)
    assert module().tolist() == pytest.approx([1, 1])
    with pytest.warns(UserWarning, match="load before converting"):
        module.double().load_state_dict(checkpoint)


@pytest.mark.parametrize("part", ["mesh.", "cloud.", "topology.", "mesh.faces"])
def test_a_strict_load_misses_what_was_taken_out(part):
    checkpoint = Obstacle(1).state_dict()
    for key in [key for key in checkpoint if key.startswith(part)]:
        del checkpoint[key]
    with pytest.raises(RuntimeError, match=f'Missing key.*"{part}'):
        Obstacle(1).load_state_dict(checkpoint)


@pytest.mark.parametrize("swap", [False, True])
def test_a_parameter_behind_a_frozen_index_follows_a_conversion_and_a_copy(swap):
    model, (verts, faces) = torch.nn.Module(), mesh(1)
    model.verts = torch.nn.Parameter(verts)
    model.index = gt.MeshIndex(model.verts, faces, frozen=True)
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    for each in model, copy.deepcopy(model):
        wanted = torch.autograd.grad(
            reference.point_face(POINTS.double(), each.verts, faces).sum(), each.verts
        )
        each.index.distance(POINTS.double(), squared=True).sum().backward()
        assert_close(each.verts.grad, wanted[0])


def test_to_is_a_modules():
    model = Model(*mesh(1), False)
    for part in model.children():
        assert part.to("cpu", torch.float64, non_blocking=True) is part
    assert model.mesh.dtype == model.cloud.dtype == torch.float64
    assert model.mesh.faces.dtype == model.topology.edges.dtype == torch.int64


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("write", ["load", "in place"])
def test_a_topology_from_another_mesh_is_never_followed_out_of_range(write, compiled):
    verts, faces = mesh(1)
    topology, other = gt.MeshTopology(faces, 42), gt.MeshTopology(faces + 100, 142).state_dict()
    loss = (
        torch.compile(gt.laplacian_loss, fullgraph=True, backend="aot_eager")
        if compiled
        else gt.laplacian_loss
    )
    topology.edges.add_(100), topology.faces.add_(100), topology.face_edges.add_(10**6)
    assert_close(loss(verts, topology), gt.laplacian_loss(verts, faces))
    if write == "load":
        topology.load_state_dict(other)
    else:
        topology.state_dict()["faces"].copy_(other["faces"])
    with pytest.raises(ValueError, match=r"faces must lie in \[0, 41\]"):
        loss(verts, topology)


@BOTH
def test_a_compiled_model_follows_its_buffers(frozen):
    model = Model(*mesh(1), frozen)
    model = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(), expected(*mesh(1)))
    for ours, theirs in zip(model.buffers(), Model(*mesh(2), frozen).buffers()):
        ours.copy_(theirs)
    assert_close(compiled(), expected(*mesh(2)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.uint32])
def test_remembered_edges_follow_their_faces_and_let_them_be_swapped(dtype):
    (verts, faces), other = mesh(1), mesh(2).faces
    first, second, faces = gt.edge_loss(verts, faces), gt.edge_loss(verts, other), faces.to(dtype, copy=True)
    assert gt.edge_loss(verts, faces) == gt.edge_loss(verts, faces) == first != second
    faces.numpy()[:] = other.numpy()
    assert gt.edge_loss(verts, faces) == second
    torch.utils.swap_tensors(faces, mesh(1).faces.to(dtype))
    assert gt.edge_loss(verts, faces) == first
