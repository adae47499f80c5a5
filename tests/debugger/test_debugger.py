"""The debugger, through `monarch debug` and through bare sockets."""

import contextlib
import re
import shutil
import socket
import sys

import pytest
from fuzzing import bounded, seeded, texts
from hypothesis import given
from hypothesis import strategies as st
from shell import eventually

from monarch_hpc.debugger import Attach, Cast, Continue, Help, ListCommand, Quit, parse_command
from monarch_hpc.debugger.commands import selects
from monarch_hpc.runtime.base.network import reserve_port

STEPPER = """
    from monarch_hpc import configure
    from monarch_hpc.actor import ActorError, current_rank, debug_controller, this_host, this_proc

    def helper(value):
        return value + 1

    class Trainer(Actor):
        @endpoint
        def step(self):
            value = current_rank().rank
            breakpoint()
            value = helper(value)
            return value

        @endpoint
        def crash(self, stop_first):
            secret = 41
            if stop_first:
                breakpoint()
            raise KeyError(secret)
"""


def debug(user, *lines, words=()):
    return user.type_in("".join(f"{line}\n" for line in lines), "monarch", "debug", *words)


def paused(user, count):
    eventually(lambda: debug(user, "quit").count("__main__.") == count)


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("l", ListCommand()),
        (" list ", ListCommand()),
        ("h", Help()),
        ("quit", Quit()),
        ("c", Continue()),
        ("a my-actor_1 12", Attach("my-actor_1", 12)),
        ("cast a ranks(3) p f(x), (y)", Cast("a", 3, "p f(x), (y)")),
        ("cast a ranks( 1 ,4, 6 ) n", Cast("a", [1, 4, 6], "n")),
        ("cast a ranks(:) n", Cast("a", range(sys.maxsize), "n")),
        ("cast a ranks(2:) n", Cast("a", range(2, sys.maxsize), "n")),
        ("cast a ranks(:5:) n", Cast("a", range(5), "n")),
        ("cast a ranks( 2 : 8 : 3 ) b 12", Cast("a", range(2, 8, 3), "b 12")),
        (
            "cast a ranks(hosts=1, gpus=(0,2), x=4::2) c",
            Cast("a", {"hosts": 1, "gpus": [0, 2], "x": range(4, sys.maxsize, 2)}, "c"),
        ),
    ],
)
def test_commands_parse(line, command):
    assert parse_command(line) == command


@pytest.mark.parametrize(
    "line",
    ["", "lists", "list all", "attach", "attach a", "attach a -1", "attach a 1 2", "attach a.b 1", "attach a \u0661"]
    + ["cast a ranks(1)", "cast a ranks(1) !x", "cast ranks(1) n", "cast a 1 n"]
    + [f"cast a ranks({ranks}) n" for ranks in ("", "1,", ",1", "1 2", "1,,2", "-1", "1:2:3:4", "::0", "1,2:3")]
    + [f"cast a ranks({ranks}) n" for ranks in ("x=", "x=1,", "x=1,2", "x=(1,)", "x=1, x=2", "x=1 y=2", "1, x=2")],
)
def test_malformed_commands_are_refused(line):
    with pytest.raises(ValueError, match=r"\."):
        parse_command(line)


@seeded
@given(st.text("0123456789:,()= xy", max_size=14) | texts(":", ",", "(", ")", "x=", ",y=", "(1,2)", "1 ", " :", "\t"))
@bounded
def test_any_selection_parses_or_is_refused(text):
    with contextlib.suppress(ValueError):
        cast = parse_command(f"cast a ranks({text}) n")
        assert selects(cast.ranks, 1, {"x": 1}) in (True, False)


@seeded
@given(st.sampled_from(["", "a ", "a x ", "cast ", "cast x ranks"]), texts("l", "x", "-", "(", ")", "(0)", "()", "\r"))
@bounded
def test_any_line_is_a_command_or_is_refused(start, rest):
    with contextlib.suppress(ValueError):
        assert isinstance(parse_command(start + rest), Attach | Cast | Continue | Help | ListCommand | Quit)


@given(st.integers(0, 20), st.integers(0, 20), st.integers(1, 5), st.integers(0, 20))
def test_a_range_selects_as_in_python(start, stop, step, rank):
    chosen = rank in range(start, stop, step)
    assert selects(parse_command(f"cast a ranks({start}:{stop}:{step}) n").ranks, rank, {}) == chosen
    by_dimension = parse_command(f"cast a ranks(x={start}:{stop}:{step}) n").ranks
    assert selects(by_dimension, 0, {"x": rank, "y": 0}) == chosen
    assert not selects(by_dimension, rank, {"y": rank})


@pytest.mark.parametrize("netcat", [None, "ncat", "nc"])
def test_a_session_lists_attaches_changes_casts_and_continues(user, netcat):
    if netcat:
        (user.folder / "tools" / netcat).symlink_to(shutil.which(netcat) or pytest.skip(f"there is no {netcat}"))
    script = user.script(
        STEPPER
        + """
    trainers = job.connect().m.spawn_procs({"gpus": 2}).spawn("trainer", Trainer)
    print("result", trainers.step.call().get().values(), debug_controller().list.call_one(False).get())
    """
    )
    run = user.start("monarch", "run", "--mesh", "m:2", script)
    run.expect("To attach: ")
    paused(user, 4)
    lines = (user.folder / script).read_text().splitlines()
    stop, last = (lines.index(f"        {text}") + 1 for text in ("value = helper(value)", "return value"))
    own_line = sys.version_info >= (3, 13)  # From then on, pdb stops on the line of the breakpoint.
    announced = re.search(r"To attach: monarch debug (.*--attach trainer (\d))", run.output)
    assert f"Attached to debug session for trainer {announced[2]}" in debug(user, words=announced[1].split())
    said = debug(
        user,
        *(
            "list",
            "bogus",
            "attach trainer 9",
            "attach trainer 1",
            *["n"] * own_line,
            "l",
            "value = 100",
            "where",
            "step",
            "step",
        ),
        *("detach", "cast trainer ranks(hosts=1) value *= 10", "cast trainer ranks(0,2,3,7) p value > 0", "list"),
        *(f"cast trainer ranks(0) b {last}", "continue"),
    )
    host = socket.gethostname()
    assert re.search(rf"trainer +3 +hosts=1,gpus=1 +{host} +__main__.step +{stop - own_line}", said)
    assert "Error: There is no command 'bogus'" in said
    assert "Error: No debug session for trainer 9" in said
    assert "->\t        value = helper(value)" in said
    assert "monarch_hpc" not in said
    assert f"Detached from debug session for trainer 1 ({host})" in said
    assert "[trainer rank 0] False\n[trainer ranks 2-3] True\n" in said
    assert re.search(r"trainer +1 .* __main__.helper", said)
    assert "result [1, 101, 21, 31] []" in run.finish()


def test_an_error_stops_post_mortem_after_a_breakpoint_or_on_request(user):
    script = user.script(
        STEPPER
        + """
    for stop_first in (True, False):
        trainer = this_host().spawn_procs().spawn(f"t{stop_first}", Trainer)
        print("caught", repr(trainer.crash.call_one(stop_first).exception().exception), flush=True)
        configure(post_mortem=True)
    """
    )
    run = user.start("python", script)
    run.expect("tTrue rank 0 paused in __main__.crash")
    said = debug(user, "attach tTrue 0", "c", "p secret + 1", "c")
    assert re.search(r"KeyError: 41\nPost mortem.*raise KeyError\(secret\).*42\n.*Detached", said, re.DOTALL)
    run.expect("tFalse rank 0 paused")
    assert "41" in debug(user, "cast tFalse ranks(0) p secret", "c")
    assert run.finish().count("caught KeyError(41)") == 2


def test_code_that_only_the_controller_has_shows_its_source(user):
    script = user.script("""
        import linecache
        from monarch_hpc.actor import this_host, this_proc
        cell = '''
        class Cell(Actor):
            @endpoint
            async def go(self):
                import asyncio, pdb
                pdb.set_trace() if os.environ.get("MONARCH_PROC") else breakpoint()
                await asyncio.sleep(0.01)
                return "only in the cell"
        '''
        linecache.cache["/nowhere/7.py"] = (0, None, cell.splitlines(True), "/nowhere/7.py")
        exec(compile(cell, "/nowhere/7.py", "exec"))
        calls = [procs.spawn("a cell", Cell).go.call_one() for procs in (this_host().spawn_procs(), this_proc())]
        print([call.get() for call in calls])
    """)
    run = user.start("python", script)
    run.expect("paused")
    paused(user, 2)
    for name in ("a_cell", "a_cell-2"):
        said = debug(user, f"attach {name} 0", "ll", "n", "n", "n")
        assert "async def go(self):" in said
        assert '-> return "only in the cell"' in said
    assert "['only in the cell', 'only in the cell']" in run.finish()


def test_a_pause_that_is_over_before_its_announcement_is_not_announced(user):
    script = user.script(f"""{STEPPER}
    from monarch_hpc.debugger.controller import DebugController

    announce, is_gone = DebugController._announce, False

    def announce_once_gone(self):
        announce(self) if is_gone else self._loop.call_later(0.05, self._announce)

    DebugController._announce = announce_once_gone
    debugger, procs = debug_controller(), this_host().spawn_procs()
    procs.spawn("brief", Trainer).step.call_one()
    debugger.wait_pending_session.call_one().get()
    procs.stop().get()
    while debugger.list.call_one(False).get():
        time.sleep(0.01)
    is_gone = True
    this_host().spawn_procs().spawn("last", Trainer).step.call_one().get()
    """)
    run = user.start("python", script)
    run.expect("last rank 0 paused")
    debug(user, "continue")
    assert "brief rank 0 paused" not in run.finish()


def test_only_the_token_opens_the_prompt_and_a_new_client_replaces_the_old(user):
    script = user.script(STEPPER + "    print(this_host().spawn_procs().spawn('t', Trainer).step.call_one().get())")
    run = user.start("python", script)
    run.expect("To attach")
    port, token = int(re.search(r"--port (\d+)", run.output)[1]), user.monarch("debug", "--token")
    assert token not in run.output

    def dial(line):
        connection = socket.create_connection(("127.0.0.1", port), timeout=60)
        assert connection.recv(7) == b"token: "
        connection.sendall(line)
        return connection

    def read_until(connection, end):
        text = b""
        with contextlib.suppress(ConnectionResetError):
            while not text.endswith(end) and (data := connection.recv(4096)):
                text += data
        return text.decode()

    with dial(f"{token}\r\nattach t 0\n".encode()) as first, contextlib.ExitStack() as idlers:
        read_until(first, b"(Pdb) ")
        for _ in range(100):
            idlers.enter_context(dial(b""))
        for junk in (b"wrong\ncontinue\n", b"\ncontinue\n", token[:-1].encode() + b"\n", b"\xff" * 100_000):
            with dial(junk) as stranger:
                assert "monarch_dbg" not in read_until(stranger, b"never")
        first.sendall(b"value = 6\n")
        read_until(first, b"(Pdb) ")
        refused = user.type_in("guess\nc\n", "monarch", "debug", "--port", port, status=1, MONARCH_HOME="other")
        assert "Wrong token" in refused
        assert "Resumed 1 session." in debug(user, "c")
        assert "Another client has taken over" in read_until(first, b"never")
    assert run.finish().endswith("\n7\n")
    assert "no debugger" in user.refused("debug")


def test_a_session_goes_with_its_proc_and_holds_up_no_stop_or_cancel(user):
    script = user.script(
        STEPPER
        + """
    import monarch_hpc.actor
    monarch_hpc.actor.unhandled_fault_hook = lambda failure: None
    def sessions():
        return [(one.actor_name, one.rank, one.coords) for one in debug_controller().list.call_one(False).get()]
    for end in ("kill", "cancel", "stop"):
        procs = this_host().spawn_procs({"gpus": 1})
        pid = procs.spawn("probe", Probe).run.call_one(os.getpid).get()
        call = procs.spawn("t", Trainer).step.call_one()
        debug_controller().wait_pending_session.call_one().get()
        assert sessions() == [("t", 0, {"gpus": 0})]
        {"kill": lambda: os.kill(pid, 9), "cancel": lambda: call.cancel(interrupt=True), "stop": procs.stop}[end]()
        print(end, type(call.exception(8)).__name__)
        while sessions():
            time.sleep(0.01)
    """
    )
    assert user.run("python", script).stdout == "kill SupervisionError\ncancel CallCancelled\nstop NoneType\n"


def test_the_environment_chooses_the_port_and_token(user):
    script = user.script(STEPPER + "    print(this_host().spawn_procs().spawn('t', Trainer).step.call_one().get())")
    with socket.create_server(("127.0.0.1", port := reserve_port())):
        assert (
            "Set MONARCH_DEBUG_SERVER_PORT"
            in user.run("python", script, status=1, MONARCH_DEBUG_SERVER_PORT=port).stderr
        )
    assert user.run("python", script, PYTHONBREAKPOINT=0).stdout == "1\n"
    chosen = {"MONARCH_DEBUG_SERVER_PORT": port, "MONARCH_DEBUG_SERVER_TOKEN": "open sesame"}
    run = user.start("python", script, **chosen)
    run.expect(f"--port {port}")
    assert "Resumed" in user.type_in("c", "monarch", "debug", MONARCH_HOME="other", **chosen)
    run.finish()


def test_a_killed_controller_does_not_shadow_the_next_on_its_server(user):
    handle = user.monarch("create", "-s", "local", "--mesh", "m:1")
    script = user.script(STEPPER + "    job.connect().m.spawn_procs().spawn('t', Trainer).step.call_one().get()")
    port = reserve_port()
    for is_last in (False, True):
        run = user.start("monarch", "run", "--server", handle, script, MONARCH_DEBUG_SERVER_PORT=port)
        run.expect("To attach")
        debug(user, "c") if is_last else run.process.kill()
        run.finish(0 if is_last else -9)


def test_a_breakpoint_in_a_remote_function_is_a_session(user):
    script = user.script("""
        import pdb, torch
        from monarch_hpc import fetch_shard, python_local_mesh, remote

        @remote(propagate=lambda x: x)
        def scale(x):
            factor = 2
            pdb.set_trace()
            return x * factor

        with python_local_mesh(gpus=2).activate():
            result = scale(torch.ones(1))
            futures = [fetch_shard(result, host=0, gpu=gpu) for gpu in range(2)]
        print("result", [future.result().tolist() for future in futures])
    """)
    run = user.start("python", script)
    run.expect("paused in __main__.scale")
    paused(user, 2)
    name = re.search(r"--attach (\S+)", run.output)[1]
    steps = ["n"] * (3 if sys.version_info >= (3, 13) else 2)  # Out of the function, which ends the session.
    assert "Detached" in debug(user, f"attach {name} 1", "factor = 7", *steps, "continue")
    assert "result [[2.0], [7.0]]" in run.finish()


def test_breakpoints_in_init_threads_and_last_lines_and_the_script_s_own(user):
    script = user.script("""
        import threading
        from monarch_hpc.actor import debug_controller, this_host, traced

        class Odd(Actor):
            def __init__(self):
                self.seen = []
                breakpoint()

            @endpoint
            def threaded(self):
                thread = threading.Thread(target=self.last)
                thread.start(), thread.join()

            @endpoint
            @traced
            def wrapped(self):
                self.last()

            @endpoint
            def seen_so_far(self):
                return self.seen

            def last(self):
                breakpoint()

        odd = this_host().spawn_procs().spawn("odd", Odd)
        calls = [odd.threaded.call_one(), odd.wrapped.call_one(), odd.wrapped.call_one()]
        outcomes, seen = [type(call.exception()).__name__ for call in calls], odd.seen_so_far.call_one().get()
        print(f"{outcomes} {seen} {debug_controller().list.call_one(False).get()}")
        breakpoint()
        print("not reached")
    """)
    run = user.start("python", script)
    run.expect("paused in __main__.__init__")
    for number, leaving in enumerate([["n"] * 3, ["c"], ["n"] * 6, ["q"]]):
        paused(user, 1)
        said = debug(user, "attach odd 0", f"self.seen.append({number})", *leaving)
        assert set(re.findall(r"> /\S*/(\w+).py", said)) == {"script"}, said
    said = run.finish(1)
    assert "['NoneType', 'NoneType', 'ActorError'] [0, 1, 2, 3] []" in said
    assert re.search(r"> .*script.py\(\d+\)<module>\(\)\n.*\n\(Pdb\) ", said)
