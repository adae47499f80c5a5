"""What Monarch's settings and their variables do to real procs."""

import os
import signal
import sys
import time
from unittest import mock

import pytest
from kit import Probe, ask, procs

from monarch_hpc import config
from monarch_hpc.actor import SupervisionError

pytestmark = [pytest.mark.quick, pytest.mark.leak_check]


def test_a_variable_that_is_set_after_the_import_is_honoured(sh):
    script = sh.script("""
        os.environ["HYPERACTOR_CODEC_MAX_FRAME_LENGTH"] = "100000"
        from monarch_hpc.actor import this_proc
        this_proc().spawn("probe", Probe).run.call_one(bytes(200_000))
    """)
    assert "codec_max_frame_length" in sh.run(sys.executable, script, status=1).stderr


def test_variables_reach_the_procs_of_workers_that_never_had_them(workers):
    hosts = workers.attach(1)
    with mock.patch.dict(os.environ, MONARCH_RDMA_MAX_CHUNK_SIZE_MB="8", HYPERACTOR_MESH_ACTOR_SPAWN_MAX_IDLE="240s"):
        (settings,) = ask(hosts.spawn_procs(), config.get_global_config)
    assert (settings["rdma_max_chunk_size_mb"], settings["actor_spawn_max_idle"]) == (8, "4m")


@pytest.mark.parametrize("key", ["mesh_proc_spawn_max_idle", "supervision_watchdog_timeout"])
def test_a_raised_limit_of_monarchs_outlasts_a_silent_host(workers, key):
    config.configure(host_timeout="500ms", **{key: "2m"})
    probe = workers.attach(1).spawn_procs().spawn("probe", Probe)
    probe.run.call_one(int).get()
    workers.processes[0].send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError):
            probe.run.call_one(int).get(2)
    finally:
        workers.processes[0].send_signal(signal.SIGCONT)
    assert probe.run.call_one(int, "1").get() == 1


def slow_exit(seconds, path):
    import atexit

    atexit.register(lambda: (time.sleep(seconds), path.touch()))


@pytest.mark.parametrize(
    ("settings", "seconds", "finishes"),
    [
        ({"process_exit_timeout": "300ms"}, 8, False),
        ({"mesh_terminate_timeout": "100ms", "process_exit_timeout": "1m"}, 1, True),
        ({"mesh_terminate_timeout": "100ms", "proc_stop_max_idle": "1m"}, 1, True),
    ],
)
def test_how_long_a_stopped_proc_has_to_exit(tmp_path, settings, seconds, finishes):
    place = procs()
    probe = place.spawn("probe", Probe)
    probe.run.call_one(slow_exit, seconds, tmp_path / "done").get()
    with config.configured(**settings):
        place.stop().get()
    assert (tmp_path / "done").exists() == finishes
    with pytest.raises(SupervisionError):
        probe.run.call_one(int).get()


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ({"HYPERACTOR_MESH_ENABLE_LOG_FORWARDING": "true"}, "[procs 0] said\n"),
        ({"HYPERACTOR_PREFIX_WITH_RANK": "false"}, "said\n"),
        ({"HYPERACTOR_MESH_ENABLE_LOG_FORWARDING": "0"}, ""),
        ({"HYPERACTOR_MESH_DEFAULT_TRANSPORT": "tcp://127.0.0.1:0"}, "[procs 0] said\n"),
    ],
)
def test_how_remote_output_is_shown(sh, workers, variables, shown):
    script = sh.script("""
        from monarch_hpc.actor import attach_to_workers
        ask(attach_to_workers(workers=sys.argv[1:], ca="trust_all_connections"), lambda: print("said"))
    """)
    assert sh.run(sys.executable, script, workers.start(), **variables).stdout == shown


def test_tcp_with_localhost_listens_on_loopback_alone(sh):
    script = sh.script("""
        import psutil
        from monarch_hpc import config
        from monarch_hpc.actor import this_host
        config.configure(default_transport=config.ChannelTransport.TcpWithLocalhost)
        ask(this_host(), int)
        sockets = [one for child in psutil.Process().children(recursive=True) for one in child.net_connections()]
        print(*{one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"})
    """)
    assert sh.run(sys.executable, script).stdout == "127.0.0.1\n"
