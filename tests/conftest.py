"""What all tests share: a private home, classes that travel by value, and a check that nothing is left behind."""

import gc
import os
import signal
import threading
import time

import cloudpickle
import psutil
import pytest
from hypothesis import settings
from kit import TRUST, AsyncProbe, Probe, Workers, procs
from lab import Lab
from shell import Shell

from monarch_hpc import actor, config
from monarch_hpc.runtime.controller import controller

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SET_BY_LIBRARIES = {"TORCHINDUCTOR_CACHE_DIR"}


def pytest_ignore_collect(collection_path, config):
    """Import only the files that a run needs, since the others may need packages that it has not installed.

    A file that is named on the command line is always imported.
    """
    chosen = config.option.markexpr
    if chosen != "libraries" and collection_path.is_file() and has_mark(collection_path, "libraries"):
        return True
    return (chosen in ("quick", "slurm", "gpu", "libraries") and not has_mark(collection_path, chosen)) or None


def has_mark(path, name):
    files = path.rglob("test_*.py") if path.is_dir() else [path]
    return any(f"pytest.mark.{name}".encode() in file.read_bytes() for file in files)


def pytest_collection_modifyitems(items):
    for module in {item.module for item in items}:
        cloudpickle.register_pickle_by_value(module)  # Or every proc would import pytest.


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    os.environ["MONARCH_HOME"] = str(tmp_path_factory.mktemp("monarch"))
    yield
    if "monarch-io" in {thread.name for thread in threading.enumerate()}:
        actor.shutdown_context().get(60)
    settled(processes)


@pytest.fixture(scope="session", autouse=True)
def signals_work():
    """A run in the background of a shell, or under nohup, ignores these, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def processes():
    """Return the descendants, but for the controller's daemon and the fork servers that it keeps for later procs."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        try:
            is_helper = process.name() in ("monarch-daemon", "monarch-forks") or "resource_tracker" in str(
                process.cmdline()
            )
            if not is_helper and process.status() != psutil.STATUS_ZOMBIE:
                found.add(f"process {process.pid} {process.name()} {process.cmdline()}")
        except psutil.Error:
            continue
    return found


def holdings():
    gc.collect()
    threads = {f"thread {one.name} {one.ident}" for one in threading.enumerate() if one.name != "monarch-faults"}
    return processes() | threads | descriptors()


def descriptors():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        try:
            found.add(f"descriptor {fd} {os.readlink(f'/proc/self/fd/{fd}')}")
        except FileNotFoundError:
            continue
    return found


def settled(leftovers):
    deadline = time.monotonic() + 20
    while (left := leftovers()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not left, "leaked"


@pytest.fixture(scope="session")
def warm_controller(private_home):
    """Open what a controller opens once, on first use, and keeps."""
    gc.freeze()  # Or each check would walk all that the tests have imported.
    workers = Workers()
    with config.configured(preload_torch=False):
        places = [actor.this_host().spawn_procs(), actor.this_proc(), workers.attach(1).spawn_procs()]
    for place in places:
        for kind in (Probe, AsyncProbe):
            place.spawn("probe", kind).run.call_one(bytes, 1 << 16).get()
    port, receiver = actor.Channel.open()
    port.send(bytes(1 << 16))
    receiver.recv().get()
    workers.close()


@pytest.fixture(autouse=True)
def nothing_leaks(request):
    """A test with this check starts with no mesh and must leave none, so it cannot share one with other tests."""
    if not request.node.get_closest_marker("leak_check"):
        yield
        return
    request.getfixturevalue("warm_controller")
    before, unexpected = holdings(), []
    # The default would depend on whether an earlier test has loaded torch here.
    config.configure(preload_torch=bool(request.node.get_closest_marker("preload_torch")))
    default, actor.unhandled_fault_hook = actor.unhandled_fault_hook, unexpected.append
    yield
    config.clear_runtime_config()
    actor.shutdown_context().get(60)
    controller.here().faults.settle()
    actor.unhandled_fault_hook = default
    assert not unexpected
    settled(lambda: holdings() - before)


@pytest.fixture(autouse=True)
def same_environment():
    """Blame the test that changes a variable, and not a later one whose commands inherit it."""
    before = dict(os.environ)
    yield
    changed = {name for name, _ in before.items() ^ dict(os.environ).items()}
    assert not changed - {"PYTEST_CURRENT_TEST"} - SET_BY_LIBRARIES


@pytest.fixture
def faults(nothing_leaks):
    """The failures that reach the root. Without this fixture, any fails the test."""
    seen = []
    actor.unhandled_fault_hook = seen.append
    return seen


@pytest.fixture
def sh(tmp_path, tmp_path_factory):
    """A shell for tests that need a controller of their own, on a machine with no SLURM."""
    shell = Shell(tmp_path, env={"MONARCH_HOME": os.environ["MONARCH_HOME"]})
    shell.keep_only(tmp_path_factory.mktemp("tools"), "env", "sh", "unshare", "mount", "head")
    yield shell
    shell.close()


@pytest.fixture
def user(tmp_path):
    """A shell with a home of its own, on a machine with no SLURM."""
    shell = Shell(tmp_path, env={"HOME": str(tmp_path / "home"), "MONARCH_DEBUG_SERVER_PORT": "0"})
    for name in ("TORCHXCONFIG", "CONDA_PREFIX", "WORKSPACE_DIR", "PYTHONBREAKPOINT"):
        shell.env.pop(name, None)
    shell.keep_only(tmp_path / "tools", "bash", "sh", "env", "echo", "cat")
    yield shell
    shell.close()
    if (tmp_path / "home/.monarch/local_cwd").exists():
        for row in shell.json("list", "--json"):
            shell.monarch("kill", row["server_handle"])


@pytest.fixture
def workers(nothing_leaks):
    """Starts real `process_allocator` daemons on loopback."""
    started = Workers()
    yield started
    started.close()


@pytest.fixture(params=["one host", "two hosts", "firewall"])
def place(request, workers):
    """Two procs. Behind the firewall, their hosts can open no port but the daemon's."""
    if request.param == "one host":
        return procs(rank=2)
    if request.param == "two hosts":
        return workers.attach(2).spawn_procs().flatten("rank")
    taken = workers.start().rpartition(":")[2]
    actor.attach_to_workers(workers=workers.urls, ca=TRUST).get()
    urls = [workers.start(MONARCH_PORTS=f"{taken}-{taken}") for _ in range(2)]
    return actor.attach_to_workers(workers=urls, ca=TRUST).spawn_procs().flatten("rank")


@pytest.fixture
def lab(request):
    """A real SLURM cluster for this test alone, so that slow tests run side by side."""
    assert request.node.get_closest_marker("slurm"), "mark this test `slurm`, or `scripts/test --full slurm` misses it"
    if os.geteuid() != 0:
        reason = "the SLURM tests need root, to start a cluster with scripts/slurm-lab"
        (pytest.fail if os.environ.get("MONARCH_TEST_NEED_SLURM") else pytest.skip)(reason)
    cluster = Lab()
    yield cluster
    cluster.down()
