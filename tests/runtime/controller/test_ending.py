"""What becomes of work that is under way when a script ends."""

import gzip
import signal
import textwrap

import pytest
from kit import notes

TOOLS = """
import asyncio, atexit, threading

def note(line):
    with open("notes", "a") as file:
        print(line, file=file)
"""


@pytest.fixture
def begin(sh, script):
    return lambda body: sh.start(*script(TOOLS + textwrap.dedent(body)))


@pytest.mark.quick
def test_queued_messages_run_and_so_do_those_that_they_send(begin, tmp_path):
    begin("""
        class Stage(Actor):
            def __init__(self, then):
                self.then = then
            @endpoint
            def take(self, item):
                time.sleep(0.05)
                self.then.take.broadcast(item) if self.then else note(item)

        class Manager(Stage):
            def __init__(self, then):
                self.then = this_host().spawn_procs().spawn("inner", Stage, then)

        last = this_proc().spawn("last", Stage, None)
        first = this_host().spawn_procs().spawn("first", Manager, last)
        atexit.register(first.take.broadcast, "from a hook")
        atexit.register(note, "hook")
        for item in range(3):
            first.take.broadcast(item)
    """).finish()
    assert notes(tmp_path / "notes") == ["0", "1", "2", "hook", "from a hook"]


@pytest.mark.quick
def test_a_failure_in_the_last_messages_is_reported(begin):
    assert "ZeroDivisionError" in begin("start().run.broadcast(lambda: time.sleep(0.2) or 1 / 0)").finish(1)


def test_an_abort_that_names_an_undecodable_file_is_reported(begin):
    program = "start().run.broadcast(lambda: context().actor_instance.abort(os.fsdecode(b'no caf\\xe9')))"
    assert "no caf\\udce9" in begin(program).finish(1)


LATE = """
from monarch_hpc.runtime.execution.wiring import runtime
from monarch_hpc.runtime.protocol import wire

def hear_late(kind):
    "As on a busy machine, one kind of message takes longer to reach this process than the others."
    handlers = runtime().handlers
    usual = handlers[getattr(wire, kind)]
    handlers[getattr(wire, kind)] = lambda message: runtime().messenger.later(2, lambda: usual(message))

def own(kind, last):
    probe = this_host().spawn_procs().spawn("last", Probe)
    run(probe, int)
    hear_late(kind)
    probe.run.broadcast(last)
"""


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("own('ActorEnded', lambda: time.sleep(0.3) or 1 / 0)", "ZeroDivisionError"),
        ("run(start(), lambda: own('ActorEnded', lambda: time.sleep(0.3) or 1 / 0))", "ZeroDivisionError"),
        ("run(start(), lambda: own('Died', lambda: time.sleep(0.3) or os.kill(os.getpid(), 9)))", "SIGKILL"),
    ],
)
def test_a_last_failure_counts_though_its_owner_hears_of_it_late(begin, program, cause):
    assert cause in begin(LATE + program).finish(1)


def test_a_last_failure_that_its_owner_handles_is_handled_once(begin, tmp_path):
    program = """
        class Supervisor(Probe):
            def __supervise__(self, failure):
                logger.run.broadcast(lambda: time.sleep(2.5) or note("handled"))
                return True

        logger = start()
        run(start(Supervisor), lambda: own("ActorEnded", lambda: time.sleep(0.3) or 1 / 0))
    """
    begin(LATE + textwrap.dedent(program)).finish()
    assert notes(tmp_path / "notes") == ["handled"]


def test_a_message_runs_though_its_actor_is_slow_to_see_it(begin, tmp_path):
    begin("""
        from monarch_hpc.runtime.execution.runner import BaseRunner

        def dawdle():
            "As on a busy machine, the actor loses the processor before and after it says that it sleeps."
            def may_sleep(self):
                BaseRunner.may_sleep = usual
                Path("idle").touch()
                while not self.cell.mailbox.queue:
                    time.sleep(0.01)
                return (usual(self), time.sleep(1))[0]

            usual, BaseRunner.may_sleep = BaseRunner.may_sleep, may_sleep

        probe = start()
        run(probe, dawdle)
        wait_for("idle")
        probe.run.broadcast(lambda: note("ran"))
    """).finish()
    assert notes(tmp_path / "notes") == ["ran"]


@pytest.mark.quick
def test_endless_loops_are_cancelled_and_other_async_work_finishes(begin, tmp_path):
    output = begin("""
        class Server(Actor):
            def __init__(self, logger):
                self.logger, self.running, self.done, self.left = logger, True, False, 3
                self.requests = asyncio.Queue()
                self.tasks = [asyncio.create_task(work) for work in (self.chat(), self.train(), asyncio.sleep(600))]

            async def chat(self):
                while self.running:
                    await self.logger.run.call_one(int)

            async def train(self):
                while not self.done:
                    await self.step()
                note("trained")

            async def step(self):
                await asyncio.sleep(0.1)
                self.left -= 1
                self.done = not self.left

            @concurrent_endpoint
            async def serve(self):
                while (answer := await self.requests.get()) is not None:
                    answer.set_result("served")

            @concurrent_endpoint
            async def wait(self):
                await asyncio.gather(asyncio.Event().wait(), Channel.open()[1].recv())

            @endpoint
            async def poll(self):
                try:
                    while True:
                        await asyncio.sleep(0.01)
                finally:
                    note("cancelled")

            @endpoint
            async def save(self):
                await asyncio.sleep(0.5)
                self.requests.put_nowait(answer := asyncio.get_running_loop().create_future())
                note(await answer)

        server = this_host().spawn_procs().spawn("server", Server, start())
        for name in ("serve", "wait", "poll", "save"):
            getattr(server, name).broadcast()
    """).finish()
    assert sorted(notes(tmp_path / "notes")) == ["cancelled", "served", "trained"]
    assert "Traceback" not in output


def test_loops_that_end_by_themselves_or_have_a_backlog_finish(begin, tmp_path):
    output = begin("""
        RUNNING = True

        async def ticks():
            while True:
                yield await asyncio.sleep(0.01)

        class Worker(Actor):
            def __init__(self):
                self.queue, self.stopped = asyncio.Queue(), False
                loops = (self.epoch, self.callback, self.consume, self.save, self.listen, self.spin)
                self.tasks = [asyncio.create_task(loop()) for loop in loops]
                for item in range(5):
                    self.queue.put_nowait(item)

            async def epoch(self):
                batches = iter(range(5))
                try:
                    while True:
                        await asyncio.sleep(0.1, next(batches))
                except StopIteration:
                    note("epoch")

            async def callback(self):
                while not self.stopped:
                    await asyncio.sleep(0.3)
                    setattr(self, "stop" + "ped", True)
                note("callback")

            async def consume(self):
                while True:
                    note(await asyncio.sleep(0.2, await self.queue.get()))

            async def save(self):
                while True:
                    with open("saved", "w") as file:
                        file.write(await asyncio.sleep(1.2, "whole"))
                    await asyncio.sleep(60)

            async def listen(self):
                async for _ in ticks():
                    pass

            async def spin(self):
                while RUNNING:
                    await asyncio.sleep(0)

        start(Worker)
    """).finish()
    assert sorted(notes(tmp_path / "notes") + notes(tmp_path / "saved")) == [*"01234", "callback", "epoch", "whole"]
    assert "Traceback" not in output


def test_threads_and_cleanups_can_still_call_other_actors(begin, tmp_path):
    begin("""
        class Tidy(Probe):
            def __cleanup__(self, exc):
                store.run.call_one(lambda: note("cleanup")).get()

        def upload():
            time.sleep(0.5)
            store.run.call_one(lambda: note("thread")).get()

        store = start()
        start(Tidy)
        run(start(), lambda: threading.Thread(target=upload).start())
    """).finish()
    assert notes(tmp_path / "notes") == ["thread", "cleanup"]


def test_an_error_that_nothing_has_read_is_shown_once(begin):
    output = begin("""
        probes = start(gpus=2)
        probes.run.call(lambda: int("read")).exception()
        for _ in range(2):
            probes.run.call(lambda: open("/no/disk"))
    """).finish()
    assert (output.count("nothing has read"), output.count("FileNotFoundError"), "ValueError" in output) == (
        1,
        1,
        False,
    )


def test_a_program_with_no_descriptors_left_ends_in_order(begin, tmp_path):
    output = begin("""
        import resource
        KEPT = []

        def leak():
            KEPT.append(open("log", "a"))
            print("line", file=KEPT[0])
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            try:
                while True:
                    KEPT.append(open(os.devnull))
            except OSError:
                pass

        probe = start()
        run(probe, lambda: print("ready"))
        run(probe, leak)
        leak()
    """).finish()
    assert (output, notes(tmp_path / "log")) == ("ready\n", ["line", "line"])


def test_those_who_wait_for_an_endless_loop_end_too(begin):
    output = begin("""
        class Looper(Actor):
            @endpoint
            async def loop(self):
                while True:
                    await asyncio.sleep(1)

        looper, logger = start(Looper), start()

        def chatter():
            while True:
                logger.run.call_one(int).exception()

        start().run.broadcast(lambda: looper.loop.call_one().get())
        run(start(), lambda: threading.Thread(target=chatter, daemon=True).start())
    """).finish()
    assert "Traceback" not in output


@pytest.mark.parametrize("place", ["this_host().spawn_procs()", "this_proc()"])
def test_running_work_is_named_and_waited_for(begin, tmp_path, place):
    run = begin(f"""
        config.configure(mesh_terminate_timeout="100ms", stop_actor_timeout="100ms")

        class Saver(Actor):
            def __init__(self):
                self.stopped = threading.Event()
                save = lambda: (self.stopped.wait(), wait_for("go-2"), note("thread"))
                threading.Thread(target=save, name="saver").start()
            @endpoint
            def save(self):
                wait_for("go-1")
            def __cleanup__(self, exc):
                self.stopped.set()

        procs = {place}
        procs.spawn("first", Probe)
        procs.spawn("trainer", Saver).save.broadcast()
    """)
    for number, work in enumerate(("trainer.save on rank 0", "the thread saver"), 1):
        run.expect(f"waits for {work}")
        (tmp_path / f"go-{number}").touch()
    run.finish()
    assert notes(tmp_path / "notes") == ["thread"]


def test_an_async_cleanup_has_its_time_and_files_are_closed(begin, tmp_path):
    begin("""
        import gzip
        PACKED = None

        class Logger(Actor):
            def __init__(self):
                global PACKED
                PACKED, self.file, self.cycle = gzip.open("packed", "wt"), open("plain", "w"), self
                print("line", file=PACKED)
                atexit.register(note, "atexit")
            async def __cleanup__(self, exc):
                await asyncio.sleep(3.2)
                print("cleanup", file=self.file)

        start(Logger)
    """).finish()
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"line\n"
    assert notes(tmp_path / "plain") + notes(tmp_path / "notes") == ["cleanup", "atexit"]


STUCK = """
def hold():
    global FILE
    FILE = open("held", "w")
    print("buffered", file=FILE)
    try:
        print("holding")
        time.sleep(600)
    finally:
        note("unwound")
"""


@pytest.mark.parametrize(
    ("work", "name"), [("hold", "probe.run"), ("lambda: threading.Thread(target=hold).start()", "hold")]
)
def test_a_forced_end_is_reported_and_loses_no_write(begin, tmp_path, work, name):
    limits = "config.configure(exit_timeout='1s', mesh_terminate_timeout='1s')"
    output = begin(f"{STUCK}\n{limits}\nprobe = start()\nrun(probe, int)\nprobe.run.broadcast({work})").finish(1)
    for part in ("killing", name, "exit_timeout"):
        assert part in output.splitlines()[-1]
    assert notes(tmp_path / "held") == ["buffered"]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_wait(begin, signum):
    run = begin(f"{STUCK}\nstart().run.broadcast(hold)")
    run.expect("waits for")
    run.process.send_signal(signum)
    assert "killing probe.run" in run.finish(128 + signum, 60)


def test_a_sigterm_between_the_waits_of_the_end_cuts_no_step_short(begin):
    output = begin("""
        import signal
        from monarch_hpc.runtime.controller.faults import FaultMonitor

        settle = FaultMonitor.settle
        FaultMonitor.settle = lambda self: signal.raise_signal(signal.SIGTERM) or settle(self)
        run(start(), lambda: print("last words"))
    """).finish(128 + signal.SIGTERM)
    assert "last words" in output and "Traceback" not in output


@pytest.mark.parametrize(
    "late", ["atexit.register(work)", "threading.Thread(target=lambda: (main.join(), work())).start()"]
)
def test_a_sigterm_after_the_script_has_ended_spares_what_is_brief_and_ends_what_is_stuck(begin, late):
    script = """
        import signal

        def work():
            for _ in range({signals}):  # Python misses one that comes just as the main thread begins to wait.
                signal.pthread_kill(main.ident, signal.SIGTERM)
                time.sleep(0.01)
            print("work is done")

        main = threading.main_thread()
        run(start(), int)
        {late}
    """
    output = begin(script.format(late=late, signals=2)).finish(128 + signal.SIGTERM)
    assert "work is done" in output and "Traceback" not in output
    assert "work is done" not in begin(script.format(late=late, signals=10**5)).finish(128 + signal.SIGTERM, 60)


def test_a_proc_that_dies_in_its_last_work_is_reported(begin):
    output = begin("""
        last = lambda: (threading.main_thread().join(), os.kill(os.getpid(), 9))
        run(start(), lambda: threading.Thread(target=last).start())
    """).finish(1)
    assert "was killed by SIGKILL" in output


@pytest.mark.parametrize(
    "end",
    [
        "1 / 0",
        "try: 1 / 0\nexcept Exception: sys.exit(1)",
        "import signal; signal.signal(15, lambda *_: sys.exit(1)); signal.raise_signal(15)",
    ],
)
def test_after_an_exception_nothing_is_waited_for(begin, tmp_path, end):
    output = begin(f"{STUCK}\nstart().run.broadcast(hold)\nwait_for('held')\ntime.sleep(0.2)\n{end}").finish(1, 60)
    assert "waits for" not in output
    assert notes(tmp_path / "held") + notes(tmp_path / "notes") == ["buffered", "unwound"]


def test_a_plain_exit_status_and_a_caught_exit_still_let_messages_run(begin, tmp_path):
    begin("""
        probe = start()
        try:
            try:
                1 / 0
            except ZeroDivisionError:
                sys.exit(2)
        except SystemExit:
            probe.run.broadcast(lambda: time.sleep(1) or note("saved"))
        sys.exit(3)
    """).finish(3)
    assert notes(tmp_path / "notes") == ["saved"]


def test_stop_flushes_files_and_reports_an_interruption(begin, tmp_path):
    output = begin(f"""{textwrap.indent(STUCK, " " * 8)}
        class Writer(Actor):
            def __init__(self):
                self.file, self.cycle = open("own", "w"), self
            @endpoint
            def write(self):
                self.file.write("written")

        config.configure(mesh_terminate_timeout="2s")
        procs = this_host().spawn_procs()
        writer = procs.spawn("writer", Writer)
        writer.write.call_one().get()
        writer.stop().get()
        print(Path("own").read_text())
        procs.spawn("stuck", Probe).run.broadcast(hold)
        wait_for("held")
        procs.stop().get()
    """).finish()
    assert output.startswith("written\n")
    assert "is interrupted before the end of stuck.run. It has 2 s (mesh_terminate_timeout)" in output
    assert notes(tmp_path / "held") == ["buffered"]


def test_a_channel_that_the_script_left_unread_holds_nobody_up(begin, tmp_path):
    begin("""
        config.configure(mailbox_bytes=10_000)
        port, receiver = Channel.open()
        start().run.broadcast(lambda: [port.send(bytes(1000)) for _ in range(1000)] and note("sent"))
    """).finish()
    assert notes(tmp_path / "notes") == ["sent"]
