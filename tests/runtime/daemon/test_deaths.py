"""Procs and hosts that die or fall silent, those that only seem to, and recovery."""

import ctypes
import fcntl
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from kit import TRUST, Cable, Probe, note, notes, probes, procs, wait_for
from shell import alive, eventually

from monarch_hpc import config
from monarch_hpc.actor import Channel, SupervisionError, attach_to_workers, current_rank, send, this_host

pytestmark = pytest.mark.leak_check


def segfault(depth=25):
    if depth:  # The stack alone is longer than a report's share of output.
        return segfault(depth - 1)
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("die", "parts"),
    [
        (segfault, ["SIGSEGV", "in segfault"]),
        (lambda: os._exit(3), ["exited with status 3"]),
        (lambda: os._exit(0), ["exited with status 0"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["SIGKILL"]),
    ],
)
def test_a_dead_proc_is_reported_in_full(faults, die, parts):
    mesh = probes(gpus=2)
    error = mesh.run.call(lambda: current_rank().rank and (print("last words"), die())).exception()
    assert (type(error), error.rank, dict(error.point), error.hostname) == (
        SupervisionError,
        1,
        {"gpus": 1},
        os.uname().nodename,
    )
    for part in [*parts, "last words"]:
        assert part in str(error)
    assert mesh.slice(gpus=0).run.call_one(int).get() == 0
    assert [failure.crashed_ranks for failure in eventually(lambda: faults)] == [[1]]


def test_a_death_wins_over_the_exceptions_that_it_causes(faults):
    def step(victim):
        if os.getpid() == victim:
            os._exit(1)
        while os.path.exists(f"/proc/{victim}"):
            time.sleep(0.001)
        raise ConnectionResetError

    mesh = probes(gpus=2)
    with pytest.raises(SupervisionError, match="status 1"):
        mesh.run.call(step, mesh.run.call(os.getpid).get().get(1)).get()


def test_a_proc_with_no_actor_is_a_fault_and_a_host_with_no_proc_is_none(faults, workers):
    hosts = workers.attach(2)
    workers.processes[0].terminate()
    eventually(lambda: len(hosts.alive()) == 1)
    assert not faults
    this_host().spawn_procs(name="idle", bootstrap=lambda: signal.alarm(1))
    (failure,) = eventually(lambda: faults)
    assert (failure.mesh_name, "SIGALRM" in failure.report()) == ("idle", True)


def test_a_death_fails_the_answer_that_a_send_is_owed(faults):
    mesh = probes(gpus=2)
    port, receiver = Channel.open_ranked()
    send(mesh.run, (lambda: os._exit(3) if current_rank().rank else "done",), {}, port)
    receipts = [receiver.recv(), receiver.recv()]
    answered, failed = sorted(receipts, key=lambda receipt: bool(receipt.exception(60)))
    assert answered.get() == (0, "done")
    with pytest.raises(SupervisionError, match="exited with status 3"):
        failed.get()

    mesh.slice(gpus=0).run.call_one(os._exit, 4).exception()  # It has answered, so the channel hears nothing.
    send(mesh.slice(gpus=1).run, (int,), {}, port)
    with pytest.raises(SupervisionError, match="exited with status 3"):
        receiver.recv().get(60)


@pytest.mark.parametrize("keep_live", [False, True])
def test_respawn_any_number_of_times(faults, keep_live):
    place = procs(gpus=2)
    old = place.spawn("probe", Probe).run.call(os.getpid).get().values()
    for _ in range(3):
        mesh = place.spawn("probe", Probe)
        with pytest.raises(SupervisionError):
            mesh.run.call(lambda: os._exit(1) if current_rank().rank else keep_live or signal.pause()).get()
        place = place.respawn(keep_live=keep_live).get()
        new = place.spawn("probe", Probe).run.call(os.getpid).get().values()
        assert (new[0] == old[0], alive(old[0]), new[1] == old[1]) == (keep_live, keep_live, False)
        old = new
    place.stop().get()
    assert not any(map(alive, old))


def test_a_dead_hosts_ranks_move_to_a_spare(faults, workers):
    config.configure(host_timeout="2s")
    hosts, spares = workers.attach(2), workers.attach(1)
    place = hosts.spawn_procs({"gpus": 2})
    mesh = place.spawn("probe", Probe)
    pids = mesh.run.call(os.getpid).get().values()
    workers.processes[1].kill()
    with pytest.raises(SupervisionError, match=workers.urls[1]):
        eventually(lambda: not mesh.run.call(int).get())
    eventually(lambda: not any(map(alive, pids[2:])))
    with pytest.raises(RuntimeError, match="spares"):
        place.respawn().get()
    assert place.respawn(spares=spares).get().spawn("probe", Probe).run.call(int).get().values() == [0] * 4
    assert len(hosts.alive()) == 1


def test_a_pause_loses_nothing_and_a_long_one_is_a_death(faults):
    config.configure(host_timeout="3s")
    mesh = probes()
    pid = mesh.run.call_one(os.getpid).get()
    os.kill(pid, signal.SIGSTOP)
    future = mesh.run.call_one(int)
    time.sleep(0.6)
    os.kill(pid, signal.SIGCONT)
    assert future.get() == 0
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(SupervisionError, match="SIGSTOP"):
        eventually(lambda: mesh.run.call_one(int).get())
    assert not alive(pid)


def test_a_short_cut_loses_nothing_and_a_long_one_ends_the_procs(faults, workers, tmp_path):
    config.configure(host_timeout="5s", mesh_orphan_timeout="5s")
    cable = Cable(workers.start())
    mesh = attach_to_workers(workers=[cable.url], ca=TRUST).spawn_procs().spawn("probe", Probe)
    pid = mesh.run.call_one(os.getpid).get()
    for i in range(200):
        mesh.run.broadcast(note, tmp_path / "log", i)
        if i % 50 == 25:
            cable.cut()
    assert mesh.run.call_one(notes, tmp_path / "log").get() == [str(i) for i in range(200)]
    cable.close()
    with pytest.raises(SupervisionError, match="has not answered"):
        mesh.run.call_one(int).get()
    eventually(lambda: not alive(pid))


def test_hosts_that_dial_each_other_at_once_stay_linked(faults, workers):
    config.configure(host_timeout="2s")
    place = workers.attach(3).spawn_procs()
    callers, callees = place.spawn("callers", Probe), place.spawn("callees", Probe)
    callees.run.call(int).get()

    def call_all(moment):
        time.sleep(max(0, moment - time.time()))
        return callees.run.call(int).get().values()

    for delay in (0.5, 4):
        assert callers.run.call(partial(call_all, time.time() + delay)).get().values() == [[0] * 3] * 3


def test_a_daemon_that_waits_for_the_file_system_lives(workers, tmp_path):
    config.configure(host_timeout="3s")
    hosts = workers.attach(1)
    mesh = hosts.spawn_procs().spawn("probe", Probe)
    pid = mesh.run.call_one(os.getpid).get()
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with python.open() as file:  # Under a lease, whoever opens or runs the file waits, as for a stalled server.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        late = hosts.with_python_executable(python).spawn_procs()
        eventually(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
        time.sleep(7)
    assert late.initialized.get()
    assert mesh.run.call_one(os.getpid).get() == pid


def test_an_actor_that_holds_the_gil_for_a_minute_lives(workers):
    mesh = workers.attach(1).spawn_procs().spawn("probe", Probe)
    assert mesh.run.call_one(lambda: ctypes.PyDLL(None).sleep(62)).get() == 0


def test_a_slow_start_is_no_death(workers, tmp_path):
    config.configure(host_timeout="2s", host_spawn_ready_timeout="2s", message_delivery_timeout="2s")
    workers_up = attach_to_workers(workers=[workers.start()], ca=TRUST).get()
    future = workers_up.spawn_procs(bootstrap=lambda: wait_for(tmp_path / "go")).spawn("probe", Probe).run.call(int)
    time.sleep(4)
    (tmp_path / "go").touch()
    assert future.get().values() == [0]


def test_new_procs_inherit_the_slow_import_of_torchs_optimizers(sh):
    script = sh.script("""
        import torch
        from monarch_hpc import config
        from monarch_hpc.actor import this_host

        def optimize():
            had = "torch._dynamo" in sys.modules
            torch.optim.SGD([torch.ones(1)])
            return had, torch.rand(1).item(), float(torch.ones(1 << 20).sum()), sorted(os.environ)

        (first,), (second,), (third,) = (ask(this_host(), optimize) for _ in range(3))
        print(first[0], second[0], second[1] != third[1], first[2:] == second[2:])
        config.configure(preload_torch=False)
        print(ask(this_host(), lambda: "torch" in sys.modules))
    """)
    assert sh.run(sys.executable, script).stdout == "False True True True\n[False]\n"


def test_new_procs_inherit_the_import_of_dtensor_alone(sh):
    script = sh.script("""
        import torch
        from monarch_hpc.actor import this_host

        def shard():
            had = [name in sys.modules for name in ("torch.distributed.tensor", "torch._dynamo")]
            from torch.distributed.tensor import Shard
            return had

        print(*ask(this_host(), shard), *ask(this_host(), shard))
    """)
    assert sh.run(sys.executable, script).stdout == "[False, False] [True, False]\n"


def test_a_proc_under_a_native_debugger_lives():
    config.configure(host_timeout="1s")
    mesh, ptrace = probes(), ctypes.CDLL(None).ptrace
    pid, attach, detach = mesh.run.call_one(os.getpid).get(), 16, 17
    if ptrace(attach, pid, None, None):
        pytest.skip("needs ptrace")
    os.waitpid(pid, 0)
    future = mesh.run.call_one(int)
    time.sleep(3)
    assert not future.done()
    ptrace(detach, pid, None, None)
    assert future.get() == 0


def test_out_of_memory_is_named(sh):
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_v1 = "memory" in own
    parent = f"memory{own['memory']}" if is_v1 else own[""]
    group = Path(f"/sys/fs/cgroup/{parent}/monarch-test-{os.getpid()}")
    script = sh.script(f"""
        Path("{group}/cgroup.procs").write_text("0")
        from monarch_hpc.actor import this_host
        ask(this_host(), lambda: len(b"x" * (4 << 30)))
    """)
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs to make a cgroup")
    try:
        limit = group / ("memory.limit_in_bytes" if is_v1 else "memory.max")
        if not limit.exists() or psutil.swap_memory().total:
            pytest.skip("needs a memory controller, and no swap")
        limit.write_text(str(300 << 20))
        assert "SIGKILL (signal 9): out of memory" in sh.run(sys.executable, script, status=1).stderr
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
