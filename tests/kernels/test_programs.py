"""Life inside real programs. Each runs in a fresh process, where it must finish and print nothing."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from geomtaichi_kernels.runtime.compiler import FORK, NAME
from tests.support import ROOT

CACHE = "GEOMTAICHI_CACHE"
pytestmark = pytest.mark.slow

PRELUDE = (
    f"NAME = {NAME!r}"
    + """
import torch

def check():
    import geomtaichi as gt
    points = torch.tensor([[0.25, 0.25, 2.0]] * 3000, requires_grad=True)
    verts = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    distance = gt.point_face_distance(points, verts, torch.tensor([[0, 1, 2]]))
    distance.sum().backward()
    assert distance.eq(2).all() and points.grad.eq(torch.tensor([0, 0, 1])).all()
    return 1

def own_init(**options):
    import contextlib, importlib, io, os, warnings
    os.environ[f"ENABLE_{NAME.upper()}_HEADER_PRINT"] = "0"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)  # Taichi's own, if nothing has byte-compiled it.
        ti = importlib.import_module(NAME)
    with contextlib.redirect_stdout(io.StringIO()):
        ti.init(ti.cpu, offline_cache=False, **options)
    return ti
"""
)


@pytest.fixture
def run(tmp_path):
    def run(program, copies=1, **variables):
        script = tmp_path / "program.py"
        script.write_text(PRELUDE + textwrap.dedent(program))
        env = {name: value for name, value in (os.environ | variables).items() if value is not None}
        options = {"env": env, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 220}
        with ThreadPoolExecutor(copies) as pool:
            for done in pool.map(
                lambda _: subprocess.run([sys.executable, script], **options), range(copies)
            ):
                assert (done.returncode, done.stdout, done.stderr) == (0, "", ""), done.stderr

    return run


def test_no_trace_is_left(run):
    run(
        """
        import io, os, sys, warnings
        sys.stdout = io.StringIO()  # As in a notebook.
        def no_network(event, arguments):
            if event.startswith(("socket.connect", "socket.getaddrinfo", "urllib.")):
                os._exit(3)
        sys.addaudithook(no_network)
        os.environ["TI_ARCH"] = os.environ["QD_ARCH"] = "vulkan"
        before = dict(os.environ), torch.get_rng_state().tolist(), torch.get_num_threads()
        warnings.simplefilter("error")
        check()
        assert before == (dict(os.environ), torch.get_rng_state().tolist(), torch.get_num_threads())
        assert torch.tensor(1e-40) * 2 > 0 and not sys.stdout.getvalue()
        assert not {"torch._dynamo", "theseus", "matplotlib"} & set(sys.modules)
        from geomtaichi_kernels.runtime import compiler
        assert compiler.program() is None and sorted(os.listdir()) == ["cache", "program.py"]
    """,
        **{CACHE: "cache"},
    )


@pytest.mark.skipif(FORK, reason="the fork has no version check")
def test_the_version_check_is_off_during_our_init(run):
    run("""
        import os, geomtaichi, taichi as ti
        del os.environ["TI_SKIP_VERSION_CHECK"]
        seen = []
        def record():
            seen.append(os.environ.get("TI_SKIP_VERSION_CHECK"))
        ti._version_check.start_version_check_thread = record
        torch.set_flush_denormal(True)
        from geomtaichi_kernels.runtime import compiler
        compiler.start(ti.cpu, offline_cache=False)
        assert seen == ["ON"] and "TI_SKIP_VERSION_CHECK" not in os.environ
        assert torch.tensor(1e-30) * 1e-10 == 0
    """)


def test_with_the_users_own_taichi(run):
    run(
        """
        ti = own_init(default_fp=None, cpu_max_num_threads=1)
        ti = own_init(default_ip=ti.i64, short_circuit_operators=False)
        field, loss = ti.field(float, 4, needs_grad=True), ti.field(float, (), needs_grad=True)
        field.fill(3)
        def settings():
            return [str(getattr(ti.cfg, name)) for name in dir(ti.cfg) if name[0] != "_"]
        before = settings()

        @ti.kernel
        def square():
            loss[None] = field[ti.i32(0)] ** 2 + 0.1

        import warnings
        warnings.filterwarnings("ignore", "cannot create weak")  # The fork's, about its own Tape.
        with ti.ad.Tape(loss):
            check()
            square()
        assert settings() == before and (field[3], field.grad[0], loss[None]) == (3, 6, 9.1)
        ti.reset()
        check()
        own_init()
        check()
    """,
        TI_DEBUG="0",
        TI_DEFAULT_FP="64",
        **{CACHE: "cache"},
    )


def test_one_variant_runs_on_any_number_of_torchs_threads(run):
    run("""
        import os
        import geomtaichi as gt
        from geomtaichi_kernels.runtime.launch import compiles

        torch.set_num_threads(1)
        points, found = torch.rand(2, 50_000, 3), []
        for threads in 1, 2, 3:
            torch.set_num_threads(threads)
            points.sum()
            tasks = len(os.listdir("/proc/self/task"))
            found.append((gt.knn(*points).index, compiles.total()))
            assert torch.equal(found[0][0], found[-1][0]) and found[0][1] == found[-1][1]
            assert len(os.listdir("/proc/self/task")) == tasks
    """)


def test_many_threads_make_the_first_call(run):
    run(
        """
        import geomtaichi
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(6) as pool:
            assert sum(pool.map(lambda _: check(), range(60))) == 60
        check()
    """,
        **{CACHE: "cache"},
    )


@pytest.mark.parametrize("home", [None, "/proc/nowhere"])
def test_without_a_usable_home(run, home):
    program = """
        import pwd
        pwd.getpwuid = {}.__getitem__  # As for a container's made-up user.
        import os, geomtaichi as gt
        assert gt.point_distance(torch.ones(4), torch.zeros(4)) == 2 and os.listdir() == ["program.py"]
    """
    run(program, HOME=home, XDG_CACHE_HOME=None, **{CACHE: home})


def test_the_cache_is_in_the_platforms_folder(run, tmp_path):
    """Windows sets neither HOME nor XDG_CACHE_HOME."""
    program = f"""
        import pathlib, platformdirs
        platformdirs.user_cache_path = lambda: pathlib.Path({str(tmp_path / "Local")!r})
        import geomtaichi as gt
        gt.point_distance(torch.ones(4), torch.zeros(4))
    """
    run(program, HOME=None, XDG_CACHE_HOME=None, **{CACHE: None})
    assert list((tmp_path / "Local" / "geomtaichi").glob("cpu-*/*"))


def test_a_missing_private_name_of_torch_fails_only_its_feature(run):
    run("""
        hidden = {
            torch: ["_add_batch_dim"],
            torch._C: ["_are_functorch_transforms_active", "_AutoDispatchBelowAutograd"],
            torch._C._functorch: ["is_functorch_wrapped_tensor", "unwrap_if_dead"],
            torch.autograd.forward_ad: ["_set_fwd_grad_enabled"],
        }
        saved = [(owner, name, vars(owner).pop(name)) for owner, names in hidden.items() for name in names]
        import geomtaichi as gt
        for owner, name, value in saved:  # torch itself still needs them.
            setattr(owner, name, value)
        check()
        x, y = torch.tensor([3.0, 4]), torch.zeros(2)
        assert torch.func.jacrev(gt.point_distance)(x, y).allclose(x / 5)
        try:
            torch.autograd.functional.jacobian(gt.point_distance, (x, y), vectorize=True)
            raise SystemExit("this needs a hidden name")
        except RuntimeError as error:
            assert "torch._add_batch_dim" in str(error)
    """)


def test_input_past_the_limit_is_refused_before_it_is_allocated(run):
    run("""
        import resource
        import geomtaichi as gt
        mesh, one = gt.ico_sphere(0), torch.ones(3)
        huge = one.expand(2**30, 3)
        calls = [
            (gt.raycast, one, huge, *mesh), (gt.visible, huge, one, *mesh), (gt.contains, huge, *mesh),
            (gt.winding_number, huge, *mesh), (gt.voxel_downsample, huge, 0.1), (gt.register, huge, *mesh),
            (lambda: gt.PointIndex(huge, frozen=True),), (gt.fit_mesh, *mesh, huge),
            (lambda: gt.MeshIndex(huge, mesh.faces, frozen=True),),
            (gt.chamfer_loss, huge, mesh.verts), (gt.edge_loss, huge, mesh.faces),
        ]
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        for function, *arguments in calls:
            try:
                function(*arguments)
                raise SystemExit(f"{function} took it")
            except ValueError as error:
                assert "2^31" in str(error)
    """)


DISTANCE = "import geomtaichi as gt; assert gt.point_distance(torch.ones(4), torch.zeros(4)) == 2"


def test_processes_that_start_at_once_leave_a_cache_that_needs_no_compiler(run, tmp_path):
    run(DISTANCE, copies=8, **{CACHE: "cache"})
    (entry,) = tmp_path.glob("cache/*/*")
    run(f"import sys; sys.executable = None; {DISTANCE}", **{CACHE: "cache"})
    whole = entry.read_bytes()
    entry.write_bytes(whole[:100] + b"?" * 50 + whole[150:])
    run(DISTANCE, **{CACHE: "cache"})
    assert b"?" * 50 not in entry.read_bytes()


def test_the_helper_is_replaced_after_ctrl_c_or_its_end(run):
    run(
        """
        import pickle, sys
        import geomtaichi as gt
        from geomtaichi_kernels.runtime import helper

        def interrupted(*_):
            raise KeyboardInterrupt

        pickle.load, load = interrupted, pickle.load
        try:
            check()
            raise SystemExit("it was not interrupted")
        except KeyboardInterrupt:
            pickle.load = load
        assert gt.point_distance(torch.ones(4), torch.zeros(4)) == 2
        helper._running[0][0].kill()
        sys.executable, python = "false", sys.executable
        try:
            check()
            raise SystemExit("it needs a helper")
        except RuntimeError as error:
            assert "false ended without an answer" in str(error)
        sys.executable = python
        check()
    """,
        **{CACHE: "cache"},
    )


def test_data_loader_workers(run):
    """The forked ones compile for themselves, after the parent has used its threads and its helper."""
    run(
        """
        import warnings
        import geomtaichi as gt

        class Distances:
            def __init__(self):
                self.index = gt.PointIndex(torch.zeros(20_000, 3))
            def __len__(self):
                return 4
            def __getitem__(self, i):
                torch.set_num_threads(2)
                return self.index.knn(torch.tensor([[i, 0.0, 0]] * 2000)).distance[0].item()

        def load(data, method):
            loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context=method)
            return [int(x) for x in loader]

        if __name__ == "__main__":
            warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about fork.
            data = Distances()
            for method in "fork", "fork", "spawn":
                assert load(data, method) == [0, 1, 2, 3]
                check()
    """,
        **{CACHE: "cache"},
    )


def test_a_forked_child_can_exit_normally(run):
    run("""
        import os, sys, warnings
        check()
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        check()
    """)


def test_points_sharded_over_two_processes(run):
    run(
        """
        import os, torch.distributed as dist
        import geomtaichi as gt

        def loss_and_gradient(rank, ranks):
            verts, faces = gt.ico_sphere(2, dtype=torch.float64)
            points = torch.randn(1001, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
            shard = points.tensor_split(ranks)[rank]
            loss = gt.point_face_distance(shard, verts.requires_grad_(), faces, squared=True).sum() / 1001
            loss.backward()
            return loss.detach(), verts.grad

        def worker(rank, folder):
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
            parts = loss_and_gradient(rank, 2)
            for part in parts:
                dist.all_reduce(part)
            torch.testing.assert_close(parts, loss_and_gradient(0, 1), rtol=1e-12, atol=1e-15)
            dist.destroy_process_group()

        if __name__ == "__main__":
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo announces itself.
            torch.multiprocessing.spawn(worker, (os.getcwd(),), nprocs=2)
        """,
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    )


@pytest.mark.parametrize("shape", ["WIDE", "NARROW"])
def test_fuzzing_with_bounds_checks(run, shape):
    run(f"""
        import sys
        sys.path.append({str(ROOT)!r})
        from geomtaichi_kernels.runtime import backend, native
        native.check_bounds = True
        from tests.support import fuzz
        backend.cpu_variant = backend.{shape}
        fuzz.run(range(120))
    """)
