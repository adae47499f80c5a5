"""What procs print and log, as the controller shows it and as the files keep it."""

import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from shell import eventually

from monarch_hpc.runtime.base.redraws import Redraws
from monarch_hpc.runtime.controller.folding import Fold

HEAD = """
    import logging
    from monarch_hpc.actor import current_rank, this_host
    def rank():
        return current_rank().rank
"""


def on_hosts(user, body, **env):
    return user.run("monarch", "run", "--mesh", "m:2", user.script(HEAD + body), **env)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_procs_neither_cut_nor_drop_the_lines_of_the_controller(user, unbuffered):
    body = """
    def chatter():
        for _ in range(300):
            print("x" * 20000)
            time.sleep(0.001)
    call = job.connect().m.spawn_procs().spawn("probe", Probe).run.call(chatter)
    count = 0
    while not call.done():
        print("line", count, "of ours")
        count += 1
        sum(range(3000))
    call.get()
    print("lines:", count)
    """
    run = user.start("monarch", "run", "--mesh", "m:2", user.script(HEAD + body), PYTHONUNBUFFERED=unbuffered)
    lines = [line for line in run.finish().splitlines() if not line.startswith("monarch: ")]
    theirs = {f"[procs {rank}] {'x' * 20000}" for rank in (0, 1)}
    *ours, last = [line for line in lines if line not in theirs]
    assert ours == [f"line {n} of ours" for n in range(int(last.removeprefix("lines: ")))]
    assert len(lines) - len(ours) == 601


def test_an_unbuffered_controller_shows_an_unfinished_line(user):
    script = user.script(
        HEAD
        + """
    ask(this_host(), rank)
    print("no end yet", end="")
    wait_for("seen")
    """
    )
    run = user.start("monarch", "run", script, PYTHONUNBUFFERED="1")
    run.expect("no end yet")
    user.touch("seen")
    run.finish()


def test_a_flood_junk_and_bars_from_32_ranks_lose_no_line(user):
    done = on_hosts(
        user,
        """
    def flood():
        for number in range(3200):
            print(rank(), number, "x" * 1000)
        os.write(1, b"junk \\xff\\xfe\\x00 \\xe2\\x82\\n")
        for step in range(2001):
            print(f"\\rbar {step}", end="", file=sys.stderr)
        print(file=sys.stderr)
        print("last", rank())
    job.connect().m.spawn_procs({"gpus": 16}).spawn("probe", Probe).run.call(flood).get()
    """,
    )
    lines = done.stdout.splitlines()
    for rank in (0, 13, 31):
        own = [line for line in lines if line.startswith(f"[procs {rank}] ") and "junk" not in line]
        assert own == [f"[procs {rank}] {rank} {n} {'x' * 1000}" for n in range(3200)] + [f"[procs {rank}] last {rank}"]
    assert sum(line.endswith("x" * 1000) for line in lines) == 32 * 3200
    assert sum("] last " in line for line in lines) == 32

    def count(text, ending):
        return sum(
            int(n or 1) for n in re.findall(rf"^\[procs .*?\] (?:\[(\d+) similar log lines\] )?{ending}$", text, re.M)
        )

    assert count(done.stdout, "junk \ufffd\ufffd\0 \ufffd") == count(done.stderr, "bar 2000") == 32
    assert len(done.stderr.splitlines()) < 200
    kept = next(user.folder.glob("home/.monarch/**/31.log")).read_bytes()
    assert b"junk \xff\xfe\x00 \xe2\x82\n" in kept
    assert b"bar 2000\n" in kept
    assert kept.count(b"bar") < 10
    assert kept.count(b"x" * 1000 + b"\n") == 3200


def test_an_inner_progress_bar_takes_no_line_per_draw(user):
    done = on_hosts(
        user,
        """
    def bars():
        from tqdm import trange
        for _ in trange(20, desc="outer", mininterval=0):
            for _ in trange(50, desc="inner", mininterval=0, leave=False):
                pass
    job.connect().m.slice(hosts=0).spawn_procs().spawn("probe", Probe).run.call(bars).get()
    """,
    )
    assert re.search(r"^\[procs 0\] outer: 100%", done.stderr, re.M)
    assert len(done.stderr.splitlines()) < 30
    assert len(user.monarch("logs", "--rank", 0).splitlines()) < 30


def test_a_stuck_terminal_holds_up_no_call_to_a_quiet_proc(user):
    script = user.script(
        HEAD
        + """
    probes = this_host().spawn_procs({"gpus": 2}).spawn("probe", Probe)
    loud = probes.slice(gpus=0).run.call_one(lambda: [print(n, "x" * 99) for n in range(50_000)] and None)
    for _ in range(50):
        time.sleep(0.02)
        probes.slice(gpus=1).run.call_one(int).get()
    assert not loud.done()
    Path("answered").touch()
    loud.get()
    """
    )
    with subprocess.Popen(["python", script], cwd=user.folder, env=user.env, stdout=subprocess.PIPE) as run:
        eventually(lambda: (user.folder / "answered").exists() or run.poll() is not None)
        assert run.stdout.read().splitlines() == [b"%d %s" % (n, b"x" * 99) for n in range(50_000)]
    assert run.returncode == 0


def test_logging_options_set_the_level_the_forwarding_and_the_window(user):
    done = on_hosts(
        user,
        """
    procs = job.connect().m.spawn_procs({"gpus": 2}, name="p")
    run = procs.spawn("probe", Probe).run
    run.call(lambda: logging.getLogger("x").debug("hidden") or rank() or print("by default")).get()
    procs.logging_option(stream_to_client=True, aggregate_window_sec=600, level=logging.DEBUG).get()
    run.call(lambda: print(f"same\\nloss {rank() // 3}") or rank() or logging.getLogger("x").debug("shown")).get()
    print("held", flush=True)
    procs.logging_option().get()
    run.call(lambda: print("muted")).get()
    procs.slice(hosts=1).logging_option(True, 600).get()
    run.call(lambda: print("at the stop", end="")).get()
    procs.stop().get()
    print("stopped", flush=True)
    near = this_host().spawn_procs({"gpus": 2}, name="near")
    near.logging_option(True, 600).get()
    near.spawn("probe", Probe).run.call(lambda: print("at the exit")).get()
    for bad in ({"level": 256}, {"level": "INFO"}, {"aggregate_window_sec": -1}):
        try:
            near.logging_option(**bad)
        except ValueError:
            continue
        sys.exit(1)
    """,
    )
    lines = done.stdout.splitlines()
    assert lines[:3] == ["[p 0] by default", "held", "[p 0-3] [4 similar log lines] same"]
    assert sorted(lines[3:5]) == ["[p 0-2] [3 similar log lines] loss 0", "[p 3] loss 1"]
    assert lines[5:] == [
        "[p 2-3] [2 similar log lines] at the stop",
        "stopped",
        "[near 0-1] [2 similar log lines] at the exit",
    ]
    assert done.stderr == "[p 0] [actor=<root>.<__main__.Probe probe{'hosts': 0/2, 'gpus': 0/2}>] shown\n"
    assert user.monarch("logs").count("muted") == 4


def test_log_messages_name_their_actor(user):
    script = user.script(
        HEAD
        + """
    from monarch_hpc import actor
    class Talker(Actor):
        @endpoint
        def talk(self):
            self.logger.addHandler(logging.StreamHandler(sys.stdout))
            for message in (["%d%%", 5], ["100%"], [""], [KeyError(1)], [{"a": 1}]):
                self.logger.debug(*message)
            actor.config.prefix_python_logs_with_actor = False
            self.logger.debug("bare")
    this_host().spawn_procs().spawn("a%s", Talker).talk.call_one().get()
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.warning("from the script")
    """
    )
    prefix = "[actor=<root>.<__main__.Talker a%s>]"
    expected = [
        f"{prefix} 5%",
        f"{prefix} 100%",
        "",
        f"{prefix} 1",
        "{'a': 1}",
        "bare",
        "[actor=<root>] from the script",
    ]
    assert user.run("python", script).stdout.splitlines() == expected


def test_initialize_logging_starts_every_line_and_logs_uncaught_errors(user):
    user.write(
        "job.py",
        """
        import logging
        from monarch_hpc.log import initialize_logging
        initialize_logging("a/b"), initialize_logging("a/b")
        logging.debug("fine")
        logging.info("two\\nlines")
        raise KeyError(3)
        """,
    )
    lines = user.run("python", "job.py", status=1).stderr.splitlines()
    assert re.fullmatch(r"I\d{4} \d\d:\d\d:\d\d\.\d{6} job.py:5\] a/b: two", lines[0])
    assert lines[1].endswith("job.py:5] a/b: lines")
    assert all(re.match(r"E\d{4} .*\] a/b:", line) for line in lines[2:])
    assert lines[-1].endswith("KeyError: 3")
    chosen = {"TORCH_MONARCH_LOG_FOLDER": "logs/new", "TORCH_MONARCH_LOG_LEVEL": "debug"}
    assert not user.run("python", "job.py", status=1, **chosen).stderr
    assert re.match(r"V.* fine\n", (user.folder / "logs/new/a_b.log").read_text())
    assert "Use one of" in user.run("python", "job.py", status=1, TORCH_MONARCH_LOG_LEVEL="loud").stderr


def test_spans_logs_and_meters_reach_an_opentelemetry_sdk(user):
    script = user.script("""
        import asyncio, logging
        from monarch_hpc.actor import get_meter, span, this_host, traced
        steps, seconds = get_meter().create_counter("steps"), get_meter().create_histogram("seconds")
        depth = get_meter().create_up_down_counter("depth")

        class Traced(Actor):
            @endpoint
            async def unobserved(self):
                steps.add(100)
                with span("nobody looks"):
                    return any(name.startswith("opentelemetry") for name in sys.modules)

            @endpoint
            async def configure(self):
                from opentelemetry import metrics, trace
                from opentelemetry.sdk.metrics import MeterProvider, export
                from opentelemetry.sdk.trace import TracerProvider
                from opentelemetry.sdk.trace.export import SimpleSpanProcessor, in_memory_span_exporter
                self.spans, self.reader = in_memory_span_exporter.InMemorySpanExporter(), export.InMemoryMetricReader()
                trace.set_tracer_provider(provider := TracerProvider())
                provider.add_span_processor(SimpleSpanProcessor(self.spans))
                metrics.set_meter_provider(MeterProvider([self.reader]))

            @traced(name="part")
            async def part(self):
                await asyncio.sleep(0)
                logging.getLogger("x").warning("note")

            @endpoint
            async def step(self):
                await self.part()
                steps.add(2, {"kind": "a"}), depth.add(-3), seconds.record(0.5)
                raise ValueError

            @endpoint(instrument=False)
            async def report(self):
                with span("report's own"):
                    pass
                spans = self.spans.get_finished_spans()
                names = {one.context.span_id: one.name for one in spans}
                metrics = self.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
                points = {one.name: one.data.data_points[0] for one in metrics}
                return (
                    [
                        [s.name, s.parent and names[s.parent.span_id], s.status.is_ok, [e.name for e in s.events]]
                        for s in spans
                    ],
                    spans[1].attributes["actor_id"],
                    [points["steps"].value, points["steps"].attributes, points["depth"].value, points["seconds"].sum],
                )

        actor = this_host().spawn_procs().spawn("t", Traced)
        assert not actor.unobserved.call_one().get()
        actor.configure.call_one().get(), actor.step.call_one().exception()
        print(json.dumps(actor.report.call_one().get()))
    """)
    spans, actor, values = user.json_of("python", script)
    assert spans == [
        ["part", "step", True, ["WARNING: note"]],
        ["step", None, False, ["exception"]],
        ["report's own", None, True, []],
    ]
    assert actor == "<root>.<__main__.Traced t>"
    assert values == [2, {"kind": "a"}, -3, 0.5]
    assert user.json_of("python", script, MONARCH_PYTHON_LOG_TRACING=0)[0][0][3] == []


def drawn(data):
    return [line.rstrip(b"\r").rpartition(b"\r")[2] for line in data.split(b"\n")]


@given(st.lists(st.text("ab\r\n", max_size=6).map(str.encode), max_size=12))
def test_thinning_redraws_leaves_each_line_as_it_was_last_drawn(chunks):
    redraws = Redraws()
    assert drawn(b"".join(map(redraws.feed, chunks)) + redraws.release()) == drawn(b"".join(chunks))


@given(st.integers(0, 2), st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["a", "a ", "b"]))))
def test_folding_accounts_for_every_line(shown, printed):
    fold = Fold("p", shown)
    seen = [line for rank, line in printed for line in fold.add(rank, [line])]
    for count, line in re.findall(r"^\[p .*?\] (?:\[(\d+) similar log lines\] )?(.*)$", fold.summary(), re.M):
        seen += [line] * int(count or 1)
    assert sorted(seen) == sorted(line for _, line in printed)


def test_a_stalled_log_holds_up_no_call_and_loses_no_line(user):
    script = user.script("""
        hosts = job.connect().m
        probes = hosts.spawn_procs({"gpus": 2}).spawn("probe", Probe)
        probes.slice(gpus=0).run.call_one(lambda: print("first")).get()
        while not (logs := list(Path("logs").rglob("0.log"))):
            time.sleep(0.05)
        os.mkfifo(stalled := logs[0].with_name("1.log"))
        for number in range(100):
            probes.slice(gpus=1).run.call_one(lambda number=number: print(number)).get()
        with open(stalled) as log:
            assert [int(log.readline()) for _ in range(100)] == list(range(100))
    """)
    user.monarch("run", "--mesh", "m:1", "-cfg", "log_dir=logs", script)
    assert [path.read_text() for path in user.folder.glob("logs/**/0.log")] == ["first\n"]
