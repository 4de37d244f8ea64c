"""Life inside real programs. Each runs in a fresh process, where it must finish and print nothing."""

import os
import subprocess
import sys
import textwrap
import time

import pytest

from geomtaichi_kernels.runtime.compiler import FORK, KERNEL_SUFFIX, LISTING, NAME, PREFIX
from tests.support import ROOT

CACHE = f"{PREFIX}_OFFLINE_CACHE_FILE_PATH"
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
    def run(program, **variables):
        script = tmp_path / "program.py"
        script.write_text(PRELUDE + textwrap.dedent(program))
        env = {name: value for name, value in (os.environ | variables).items() if value is not None}
        done = subprocess.run(
            [sys.executable, script], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=220
        )
        assert (done.returncode, done.stdout, done.stderr) == (0, "", ""), done.stderr

    return run


def test_no_trace_is_left(run):
    run("""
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
    """)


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
        check()
        assert seen == ["ON"] and "TI_SKIP_VERSION_CHECK" not in os.environ
        assert torch.tensor(1e-30) * 1e-10 == 0
    """)


def test_with_the_users_own_taichi(run):
    run("""
        ti = own_init(default_fp=None, cpu_max_num_threads=1)
        ti = own_init(default_fp=ti.f64, default_ip=ti.i64, short_circuit_operators=False)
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
    """)


def test_thread_count_follows_torch_and_spares_the_users_fields(run):
    run("""
        import os, sys
        torch.set_num_threads(1)
        check()
        ti = sys.modules[NAME]
        assert ti.cfg.cpu_max_num_threads == 1
        torch.set_num_threads(2)
        check()
        assert ti.cfg.cpu_max_num_threads == 2
        if sys.platform == "linux" and len(cores := os.sched_getaffinity(0)) > 1:
            sets = {frozenset(os.sched_getaffinity(int(task))) for task in os.listdir("/proc/self/task")}
            assert sets == {frozenset(cores), frozenset(sorted(cores)[::2]), frozenset(sorted(cores)[1::2])}
        field = ti.field(ti.f32, 2)
        field[1] = 5
        torch.set_num_threads(3)
        check()
        assert field[1] == 5
    """)


def test_many_threads_make_the_first_call(run):
    run("""
        import geomtaichi
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(6) as pool:
            assert sum(pool.map(lambda _: check(), range(60))) == 60
        check()
    """)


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
    assert list((tmp_path / "Local" / NAME / "geomtaichi").rglob(f"*.{KERNEL_SUFFIX}"))


def test_a_missing_private_name_of_torch_fails_only_its_feature(run):
    run("""
        import torch.utils._pytree as pytree
        hidden = {
            torch: ["_add_batch_dim"],
            torch._C: ["_are_functorch_transforms_active", "_AutoDispatchBelowAutograd"],
            torch._C._functorch: ["is_functorch_wrapped_tensor", "unwrap_if_dead"],
            torch.autograd.forward_ad: ["_set_fwd_grad_enabled"],
            pytree: ["tree_leaves", "register_pytree_node"],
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


def test_kernels_are_cached_on_disk_despite_a_lock(run, tmp_path):
    cache = tmp_path / "cache"
    lock = (cache / LISTING).with_suffix(".lock")
    lock.parent.mkdir(parents=True)
    lock.touch()
    os.utime(lock, (0, 0))
    run("check()", **{CACHE: str(cache)})
    stamps = {path: path.stat().st_mtime_ns for path in cache.rglob(f"*.{KERNEL_SUFFIX}")}
    run("check()", **{CACHE: str(cache)})
    assert len(stamps) >= 4 and stamps == {
        path: path.stat().st_mtime_ns for path in cache.rglob(f"*.{KERNEL_SUFFIX}")
    }
    lock.touch()
    os.utime(lock, (time.time() + 600,) * 2)  # As if another process held it.
    run("check()", **{CACHE: str(cache)})


@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing", "listing"])
def test_a_damaged_kernel_cache_heals(run, tmp_path, damage):
    cache = tmp_path / "cache"
    program = "import geomtaichi as gt; assert gt.point_distance(torch.ones(4), torch.zeros(4)) == 2"
    run(program, **{CACHE: str(cache)})
    (kernel,) = cache.rglob(f"*.{KERNEL_SUFFIX}")
    path = cache / LISTING if damage == "listing" else kernel
    whole = path.read_bytes()
    damaged = whole[:100] + b"?" * 50 + whole[150:] if damage == "flipped" else whole[:100]
    path.unlink() if damage == "missing" else path.write_bytes(damaged)
    run(program, **{CACHE: str(cache)})
    assert len(path.read_bytes()) == len(whole) and b"?" * 50 not in path.read_bytes()


def test_ctrl_c_anywhere_in_the_first_call_heals(run):
    run("""
        import signal, sys
        import geomtaichi
        from geomtaichi_kernels.runtime.compiler import program

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.

        def interrupted(when, how):
            def watch(frame, *_):
                if when(frame):
                    sys.setprofile(None)
                    how()
            sys.setprofile(watch)
            try:
                check()
            except KeyboardInterrupt:
                return True

        def throw():
            raise KeyboardInterrupt

        def ctrl_c():
            signal.raise_signal(signal.SIGINT)

        assert interrupted(lambda _: program() is not None, throw)
        assert interrupted(lambda _: program() is not None, ctrl_c)
        for name in "box_of", "feature", "project", "bind":
            assert interrupted(lambda frame: frame.f_code.co_name == name, ctrl_c), name
        check()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """)


def test_data_loader_workers(run):
    run("""
        import warnings
        import geomtaichi as gt

        class Distances:
            def __init__(self):
                self.index = gt.PointIndex(torch.zeros(1, 3))
            def __len__(self):
                return 4
            def __getitem__(self, i):
                return self.index.knn(torch.tensor([[i, 0.0, 0]])).distance.item()

        def load(data, method):
            loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context=method)
            return [int(x) for x in loader]

        class Checks(list):
            def __getitems__(self, _):
                return [check()]

        if __name__ == "__main__":
            warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about fork.
            assert load(Checks([0, 0]), "fork") == [1, 1]
            assert load(Distances(), "spawn") == [0, 1, 2, 3]
            try:
                load(Distances(), "fork")
                raise SystemExit("a child forked after first use must refuse")
            except RuntimeError as error:
                assert "spawn" in str(error)
    """)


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
        own_init(debug=True)
        from geomtaichi_kernels.runtime import backend
        from tests.support import fuzz
        backend.forced_variant = backend.{shape}
        fuzz.run(range(120))
    """)
