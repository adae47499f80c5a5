"""Workers that are started by hand, and the allocators over them."""

import asyncio
import os
import signal
import sys
from datetime import timedelta

import psutil
import pytest
from kit import TRUST, ask, free_url, probes
from shell import alive, eventually

from monarch_hpc import config
from monarch_hpc.actor import HostMesh, ProcMesh, Shape, Slice, attach_to_workers, start_worker_loop_forever
from monarch_hpc.allocator import (
    AllocConstraints,
    AllocSpec,
    ChannelAddr,
    ChannelTransport,
    LocalAllocator,
    ProcessAllocator,
    RemoteAllocator,
    RemoteAllocInitializer,
    StaticRemoteAllocInitializer,
)
from monarch_hpc.spmd import setup_torch_elastic_env

pytestmark = pytest.mark.leak_check


def daemon_pid():
    return psutil.Process().parent().ppid()


def allocate(allocator, labels=None, **dims):
    return ProcMesh.from_alloc(allocator.allocate(AllocSpec(AllocConstraints(labels), **dims)))


def test_every_form_of_address(workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    old_tcp = free_url().replace("://", "!")
    urls = [free_url(), old_tcp, f"ipc://{folder}/a", f"unix!{folder}/b", ChannelAddr.any(ChannelTransport.Unix)]
    futures = [probes().run.call_one(str, urls[0]), *urls[1:]]
    hosts = attach_to_workers(workers=futures, ca=TRUST)  # Before they are up.
    for url in urls:
        workers.start(url=url)
    assert hosts.sizes == {"hosts": 5}
    assert ask(hosts.spawn_procs(), daemon_pid) == [process.pid for process in workers.processes]


def test_a_missing_worker_is_named():
    config.configure(mesh_attach_config_timeout="500ms")
    url = free_url()
    with pytest.raises(RuntimeError, match=url):
        attach_to_workers(workers=[url], ca=TRUST).initialized.get()


@pytest.mark.parametrize(("loop", "after"), [("forever", ""), ("until_shutdown", "returned\n")])
def test_worker_loops(sh, loop, after):
    url = free_url()
    script = sh.script(f"""
        from monarch_hpc.actor import run_worker_loop_{loop}
        run_worker_loop_{loop}(address={url!r}, ca={TRUST!r})
        print("returned")
    """)
    worker = sh.start(sys.executable, script)
    hosts = attach_to_workers(workers=[url], ca=TRUST)
    assert ask(hosts.spawn_procs(), daemon_pid) == [worker.process.pid]
    hosts.shutdown().get()
    assert worker.finish() == after


def test_a_worker_on_a_thread():
    url = free_url()
    served = start_worker_loop_forever(address=url, ca=TRUST)
    hosts = attach_to_workers(workers=[url], ca=TRUST)
    assert ask(hosts.spawn_procs(), daemon_pid) == [os.getpid()]
    hosts.shutdown().get()
    assert served.get() is None


def test_a_worker_and_a_controller_need_only_the_path(sh, tmp_path):
    url = free_url()
    sh.write("sitecustomize.py", f"import pwd\npwd.getpwuid = lambda _: pwd.struct_passwd([{str(tmp_path)!r}] * 7)\n")
    bare = ["env", "-i", f"PATH={sh.env['PATH']}", f"PYTHONPATH={tmp_path}"]  # So that the real home stays untouched.
    worker = sh.start(*bare, "process_allocator", f"--addr={url}")
    script = sh.script(f"""
        from monarch_hpc.actor import attach_to_workers
        hosts = attach_to_workers(workers=[{url!r}], ca={TRUST!r})
        print(ask(hosts, lambda: 1))
        hosts.shutdown()
    """)
    assert sh.run(*bare, sys.executable, script).stdout == "[1]\n"
    worker.finish()
    assert (tmp_path / ".monarch/key").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("transport", ["ipc", "tcp://127.0.0.1:0"])
def test_meshes_survive_pickle_into_another_controller(sh, tmp_path, transport):
    first = sh.script(f"""
        import pickle
        from monarch_hpc.actor import enable_transport, this_host
        enable_transport({transport!r})
        mesh = this_host().spawn_procs({{"gpus": 2}}).spawn("probe", Probe)
        enable_transport({transport!r})
        try:
            enable_transport("tcp")
        except RuntimeError:
            Path("mesh").write_bytes(pickle.dumps(mesh))
            print("ready", flush=True)
            wait_for("done")
    """)
    second = sh.script(
        """
        import pickle
        print(pickle.loads(Path("mesh").read_bytes()).run.call(lambda: 1).get().values())
        """,
        "second.py",
    )
    owner = sh.start(sys.executable, first)
    owner.expect("ready")
    assert sh.run(sys.executable, second).stdout == "[1, 1]\n"
    (tmp_path / "done").touch()
    assert owner.finish() == "ready\n"


def all_reduce():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total.item()


def test_two_daemons_give_stacked_meshes_that_reduce(workers):
    import torch  # noqa: F401  Procs then inherit it from their fork server.

    config.configure(preload_torch=True)
    urls = [workers.start(), workers.start()]
    allocator = RemoteAllocator("world", StaticRemoteAllocInitializer(*urls), heartbeat_interval=timedelta(seconds=1))
    large, small = allocate(allocator, hosts=2, gpus=4), allocate(allocator, hosts=2, gpus=1)
    assert large.sizes == {"hosts": 2, "gpus": 4}
    first, second = (process.pid for process in workers.processes)
    assert (ask(large, daemon_pid), ask(small, daemon_pid)) == ([first] * 4 + [second] * 4, [first, second])
    for place in (large, small):
        setup_torch_elastic_env(place)
    assert (ask(large, all_reduce), ask(small, all_reduce)) == ([36] * 8, [3] * 2)
    large.stop().get()
    assert ask(small, int) == [0, 0]


def test_initializers(workers):
    url = workers.start()

    class Labelled(RemoteAllocInitializer):
        def __init__(self):
            self.asked = []

        async def initialize_alloc(self, match_labels):
            self.asked.append(match_labels)
            return [url, free_url()] if match_labels else []

    class Bare(RemoteAllocInitializer):
        async def initialize_alloc(self):
            return [url]

    labelled, static = Labelled(), StaticRemoteAllocInitializer(url)
    assert ask(allocate(RemoteAllocator("w", labelled), {"a": "b"}, hosts=1, gpus=2), int) == [0, 0]
    assert labelled.asked == [{"a": "b"}]
    with pytest.raises(RuntimeError, match="initializer must return non-empty list of addresses"):
        allocate(RemoteAllocator("w", labelled), gpus=1).get()
    with pytest.raises(RuntimeError, match="needs 2 hosts"):
        allocate(RemoteAllocator("w", Bare()), hosts=2, gpus=1).get()
    addresses = asyncio.run(static.initialize_alloc())
    assert addresses == static.addrs == [url]
    assert addresses is not static.addrs
    with pytest.raises(TypeError, match="abstract"):
        RemoteAllocInitializer()


def test_local_allocators():
    async def local():
        spec = AllocSpec(AllocConstraints(), a=1, b=2)
        assert spec.extent == {"a": 1, "b": 2}
        return await ProcMesh.from_alloc(await LocalAllocator().allocate(spec))

    assert ask(asyncio.run(local()), os.getpid) == [os.getpid()] * 2
    allocator = ProcessAllocator(sys.executable, ["-m", "monarch_hpc.bootstrap_main"], {"COLOUR": "red"})
    alloc = allocator.allocate(AllocSpec(AllocConstraints(), gpus=2))
    place = ProcMesh.from_alloc(alloc, setup=lambda: os.environ.update(SHADE="dark"))
    assert ask(place, lambda: os.environ["SHADE"] + os.environ["COLOUR"]) == ["darkred"] * 2
    hosts = HostMesh(Shape(["hosts"], Slice.new_row_major([2])), ProcessAllocator("monarch_bootstrap"))
    assert len(set(ask(hosts.spawn_procs({"gpus": 2}), os.getpid))) == 4


def test_process_allocator_ends_with_its_procs_on_sigterm(workers, faults):
    (pid,) = ask(workers.attach(1).spawn_procs(), os.getpid)
    workers.processes[0].send_signal(signal.SIGTERM)
    assert workers.processes[0].wait(30) == 0
    assert not alive(pid)
    assert "SIGTERM" in eventually(lambda: faults)[0].report()


def test_process_allocator_ends_when_idle_and_refuses_bad_input(workers, sh):
    workers.start("--timeout-sec=0.5")
    assert workers.processes[0].wait(30) == 0
    attach_to_workers(workers=[workers.start()], ca=TRUST).get()
    for option, message in ((f"--addr={workers.urls[1]}", "Cannot listen"), ("--addr=smoke://x", "address")):
        refusal = sh.run("process_allocator", option, status=1).stderr
        assert message in refusal
        assert refusal.count("\n") == 1
