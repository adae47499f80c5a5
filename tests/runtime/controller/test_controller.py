"""How a controller's process ends, and what ends with it."""

import os
import signal
import sys
import textwrap
import time

import psutil
import pytest
from kit import TRUST, notes
from shell import alive, eventually

pytestmark = pytest.mark.leak_check

START = """
import atexit
from monarch_hpc import actor, config

class Tidy(Probe):
    def __cleanup__(self, exc):
        print("cleaned up")

def start(hosts=None):
    mesh = (hosts or actor.this_host()).spawn_procs().spawn("tidy", Tidy)
    Path("pid").write_text(str(mesh.run.call_one(os.getpid).get()))
    return mesh

def die():
    os._exit(9)
"""


@pytest.fixture
def start(sh, tmp_path):
    """Start a script with no `__main__` guard. In the end, its proc and its socket files must be gone."""
    temp = f"/tmp/monarch-test-{os.urandom(6).hex()}"
    os.mkdir(temp)
    yield lambda body, *flags: sh.start(
        sys.executable, "-u", *flags, sh.script(START + textwrap.dedent(body)), TMPDIR=temp
    )
    eventually(lambda: not any(alive(int(pid)) for pid in notes(tmp_path / "pid")))
    eventually(lambda: not os.listdir(temp))
    os.rmdir(temp)


@pytest.mark.parametrize(("end", "status"), [("", 0), ("sys.exit(7)", 7)])
def test_an_ordinary_end_is_quiet_and_keeps_its_status(start, end, status):
    assert start(f"print('once'); start(); {end}").finish(status) == "once\ncleaned up\n"


@pytest.mark.parametrize(
    "holder",
    [
        "mesh.run.call_one(Job()).get()",
        "mesh.run.call_one(Job()).get(); thread.receiver = actor.Channel.open()[1]; thread.start()",
        "runtime().host_news.notices['host'] = lambda *_: None",
    ],
    ids=["a class that was sent", "and a daemon thread that holds a channel", "a callback"],
)
def test_a_file_that_the_script_leaves_open_gets_its_last_writes(start, tmp_path, holder):
    """Python closes it only if nothing that a daemon thread holds leads to the script's globals."""
    start(f"""
        import threading
        from monarch_hpc.runtime.execution.wiring import runtime

        class Job:
            def __call__(self): ...

        thread = threading.Thread(target=time.sleep, args=[600], daemon=True)
        log, mesh = open("log", "w"), start()
        log.write("last words")
        {holder}
    """).finish(0)
    assert (tmp_path / "log").read_text() == "last words"


def test_ctrl_c_names_the_call_and_exits(start):
    run = start("start().run.call(lambda: print('began') or time.sleep(600)).get()")
    run.expect("began")
    time.sleep(0.2)
    os.killpg(run.process.pid, signal.SIGINT)
    output = run.finish(-signal.SIGINT, 60)
    for part in ("KeyboardInterrupt", "tidy.run", "running run"):
        assert part in output


def test_a_caught_ctrl_c_keeps_the_mesh(start):
    run = start("""
        mesh = start()
        for _ in range(30):
            try:
                print("ready")
                while True:
                    assert mesh.run.call_one(lambda: 1).get() == 1
            except KeyboardInterrupt:
                pass
        print("answer", mesh.run.call_one(lambda: 2).get())
    """)
    for count in range(1, 31):
        eventually(lambda count=count: run.output.count("ready") == count or run.process.poll() is not None)
        run.process.send_signal(signal.SIGINT)
    assert run.finish() == "ready\n" * 30 + "answer 2\ncleaned up\n"


def test_thousands_of_interrupts_at_any_point_keep_the_mesh(start):
    run = start("""
        import random, signal

        def interrupt(*_):
            fired.append(1)
            raise KeyboardInterrupt

        def work():
            signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, 6e-4))
            while not fired:
                assert mesh.run.call_one(int).get() == 0
                mesh.run.broadcast(bytes(1000).decode)
                assert mesh.run.call(str).get().values() == [""]

        config.configure(mailbox_bytes=4000)
        mesh, dice = start(), random.Random(0)
        mesh.run.call(int).get().values()
        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(3000):
            fired = []
            try:
                work()
            except KeyboardInterrupt:
                pass
        print("answer", mesh.run.call_one(lambda: 2).get())
    """)
    assert run.finish().endswith("answer 2\ncleaned up\n")


def test_sigterm_stops_meshes_in_order(start):
    run = start("start(); print('ready'); time.sleep(600)")
    run.expect("ready")
    run.process.terminate()
    assert run.finish(128 + signal.SIGTERM) == "ready\ncleaned up\n"


@pytest.mark.quick
@pytest.mark.parametrize("victims", ["controller", "daemon", "both"])
@pytest.mark.parametrize("remote", [False, True])
def test_kill_9_leaves_no_orphan(start, workers, tmp_path, victims, remote):
    hosts = f"actor.attach_to_workers(workers=[{workers.start()!r}], ca={TRUST!r})" if remote else ""
    run = start(f"""
        config.configure(host_timeout="3s")
        start({hosts}).run.call(lambda: print('began') or time.sleep(600)).get()
    """)
    run.expect("began")
    controller = psutil.Process(run.process.pid)
    family, (daemon,) = controller.children(recursive=True), controller.children()
    for victim in {"controller": [controller], "daemon": [daemon], "both": [daemon, controller]}[victims]:
        victim.kill()
    output = run.finish(1 if victims == "daemon" else -signal.SIGKILL)
    assert victims != "daemon" or "own daemon has died" in output
    eventually(lambda: not any(alive(process.pid) for process in family))


def test_a_controller_paused_by_ctrl_z_keeps_its_procs(start, workers, tmp_path):
    run = start(f"""
        config.configure(host_timeout="2s", mesh_orphan_timeout="2s")
        mesh = start(actor.attach_to_workers(workers=[{workers.start()!r}], ca={TRUST!r}))
        print("ready")
        wait_for("go")
        print("answer", mesh.run.call_one(int).get())
    """)
    run.expect("ready")
    os.killpg(run.process.pid, signal.SIGSTOP)
    time.sleep(4)
    os.killpg(run.process.pid, signal.SIGCONT)
    (tmp_path / "go").touch()
    assert "answer 0" in run.finish()


def test_try_except_is_enough_to_recover(start):
    output = start("""
        config.configure(fault_timeout="1s")
        try:
            start().run.call(die).get()
        except SupervisionError:
            time.sleep(2)
            print("recovered")
    """).finish()
    assert "exited with status 9" in output
    assert "recovered" in output


def test_a_script_may_end_right_after_its_except(start):
    output = start("""
        import threading
        from monarch_hpc.runtime.execution.wiring import runtime

        messenger = runtime().messenger

        def post(address, message, post=messenger.post):  # The controller's socket to itself is slow.
            if address != messenger.address or type(message).__name__ != "FailureSeen":
                return post(address, message)
            timer = threading.Timer(60, post, (address, message))
            timer.daemon = True
            timer.start()

        mesh, other = start(), start()
        other.run.broadcast(lambda: time.sleep(1))
        other.run.broadcast(lambda: print("the last work ran"))
        messenger.post = post
        try:
            mesh.run.call(die).get()
        except SupervisionError:
            print("recovered")
    """).finish()
    assert "recovered" in output
    assert "the last work ran" in output


@pytest.mark.parametrize(
    "body",
    [
        "start().run.broadcast(lambda: 1 / 0); time.sleep(600)",
        "config.configure(fault_timeout='1s'); start().run.broadcast(die); time.sleep(600)",
        "config.configure(fault_timeout='1s'); unread = start().run.call(die); time.sleep(600)",
        "unread = start().run.call(die)\nwhile not unread.done(): time.sleep(0.01)",
        "actor.unhandled_fault_hook = lambda failure: 1 / 0; start().run.broadcast(die); time.sleep(600)",
    ],
)
def test_a_failure_is_never_silent(start, body):
    output = start(f"atexit.register(print, 'atexit ran')\n{body}").finish(1)
    for part in ("have failed", "exiting", "atexit ran"):
        assert part in output
    assert "KeyboardInterrupt" not in output


def test_an_error_in_init_is_reported_with_no_call(start):
    output = start("""
        class Broken(Actor):
            def __init__(self):
                raise KeyError("no config")
        actor.this_host().spawn_procs({"gpus": 3}).spawn("broken", Broken)
        time.sleep(600)
    """).finish(1)
    assert output.count('raise KeyError("no config")') == 1


def test_a_users_hook_sees_every_fault_on_a_thread_and_the_program_goes_on(start):
    output = start("""
        import threading
        seen = []
        actor.unhandled_fault_hook = lambda failure: seen.append(threading.current_thread() is threading.main_thread())
        start().run.call(die).exception()
        start().run.broadcast(die)
        while len(seen) < 2:
            time.sleep(0.01)
        print(seen)
    """).finish()
    assert output == "[False, False]\n"


def test_an_interactive_controller_never_exits(start):
    output = start(
        "config.configure(fault_timeout='200ms'); start().run.broadcast(die); time.sleep(2); print('still here')", "-i"
    ).finish()
    assert "have failed" in output
    assert "still here" in output


def test_the_runtime_leaves_sigusr1_alone(start):
    output = start("""
        import signal
        handler = lambda: signal.getsignal(signal.SIGUSR1)
        print(start().run.call_one(handler).get() == handler() == signal.SIG_DFL)
    """).finish()
    assert output.startswith("True")
