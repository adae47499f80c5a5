"""`monarch stacks`, `top` and `trace`, on a plain script and on simulated hosts."""

import faulthandler
import json
import os
import re
import signal

from hypothesis import given
from hypothesis import strategies as st
from shell import eventually

from monarch_hpc.runtime.protocol.stats import parse_dump

BUSY = """
    import asyncio, ctypes, logging
    from monarch_hpc.actor import concurrent_endpoint, current_rank, span, this_host, traced

    class Worker(Actor):
        @endpoint
        def work(self):
            Path(f"began-{os.getpid()}").touch()
            if current_rank().rank == 2:
                print("slept", ctypes.PyDLL(None).sleep(600))  # With the GIL.
            with span("waiting"):
                time.sleep(600)

        @endpoint
        def quick(self):
            self.inner()

        @traced
        def inner(self):
            logging.warning("half %s", "way")

        @endpoint(instrument=False)
        def quiet(self):
            pass

    class Server(Actor):
        @concurrent_endpoint
        async def serve(self, seconds):
            await self.nap(seconds)

        async def nap(self, seconds):
            await asyncio.sleep(seconds)

    def busy(hosts, count):
        procs = hosts.spawn_procs({"gpus": count}, name="train")
        workers, server = procs.spawn("worker", Worker), this_host().spawn_procs(name="near").spawn("server", Server)
        workers.quick.call().get(), workers.quiet.call().get()
        for call in [server.serve.call(0.2), time.sleep(0.05), server.serve.call(0.2)]:
            call and call.get()
        server.serve.broadcast(600), server.serve.broadcast(600)
        workers.work.broadcast(), workers.quiet.broadcast(), workers.quiet.broadcast()
        while len(list(Path().glob("began-*"))) < len(workers):
            time.sleep(0.01)
        print("ready", flush=True)
        wait_for("done")
"""


def places(groups):
    return [(one["mesh"], one["ranks"], [frame["function"] for frame in one["frames"]]) for one in groups]


def test_stacks_top_and_trace_show_every_proc_of_a_server_and_its_controller(user):
    run = user.start("monarch", "run", "--mesh", "m:2", user.script(BUSY + "    busy(job.connect().m, 2)"))
    run.expect("ready")
    seen = eventually(lambda: (one := user.json("stacks", "--json")) and len(one["groups"]) == 3 and one)
    assert places(seen["groups"]) == [
        ("train", [2], ["work"]),
        ("train", [0, 1, 3], ["work"]),
        ("near", [0], ["serve", "nap", "sleep"]),
    ]
    assert [frame["function"] for frame in seen["controllers"][0]["frames"]] == ["<module>", "busy", "wait_for"]
    text = user.monarch("stacks")
    assert re.match(r'train rank 2 \(1 of 4\) on \S+: holds the GIL\n  File ".*script.py", line \d+, in work\n', text)
    assert "    time.sleep(600)\n" in text
    assert "slept" not in run.output  # The signal has cut no system call short.

    def answered():
        rows = {row["proc"]: row for row in user.json("top", "--json")["rows"]}
        return sum(bool(row["note"]) for row in rows.values()) == 1 and rows

    rows = eventually(answered)
    assert [rows["train 0"][key] for key in ("actor", "queue", "running")] == ["worker", 2, "work"]
    assert rows["train 0"]["age"] > 0.5
    assert rows["train 2"]["note"] == "holds the GIL"
    assert rows["train 2"]["memory_bytes"] > 1 << 20
    assert (rows["near 0"]["running"], rows["near 0"]["also_running"]) == ("serve", 1)
    assert re.search(r"train 3 .* worker +2 +0 work +[\d.]+s", user.monarch("top", "--once"))

    assert "no answer from train 2 (holds the GIL)" in user.run("monarch", "trace", "-o", "out.json").stderr
    events = json.loads((user.folder / "out.json").read_text())["traceEvents"]
    pids = {
        event["args"]["name"].rpartition(" ")[0]: event["pid"] for event in events if event["name"] == "process_name"
    }
    own = {event["name"]: event for event in events if event["pid"] == pids["train 3"] and event["ph"] != "M"}
    assert list(own) == ["quick", "inner", "WARNING: half way", "work", "waiting"]
    quick, inner = own["quick"], own["inner"]
    assert quick["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= quick["ts"] + quick["dur"] <= own["work"]["ts"]
    assert own["waiting"]["args"]["unfinished"]
    first, second, *_ = [event for event in events if event["name"] == "serve"]
    assert first["dur"] >= 200_000
    assert first["tid"] != second["tid"] or not second["ts"] < first["ts"] + first["dur"] < second["ts"] + second["dur"]
    assert "Cannot write" in user.refused("trace", "-o", "no/such/folder")
    assert "has had no fault" in user.refused("stacks", "--saved")
    run.process.terminate()
    run.finish(143)


def test_a_plain_script_is_listed_while_it_runs(user):
    script = user.script("""
        from monarch_hpc.actor import this_host
        probe = this_host().spawn_procs(name="solo").spawn("probe", Probe)
        print("ready", probe.run.call_one(lambda: print("from the proc") or os.getpid()).get(), flush=True)
        while not os.path.exists("done"):
            probe.run.call_one(int).get()
    """)
    run = user.start("python", script)
    run.expect("ready")
    assert [row["name"] for row in eventually(lambda: user.json("list", "--json"))] == [script]
    assert user.monarch("logs") == "[solo 0] from the proc"
    row = user.json("top", "--json", "--sort", "calls")["rows"][0]
    assert row["calls_per_second"] > 10
    assert row["cpu_percent"] > 0
    os.kill(row["pid"], signal.SIGSTOP)
    assert ": stopped" in user.monarch("stacks")
    os.kill(row["pid"], signal.SIGCONT)
    user.touch("done")
    run.finish()
    assert user.json("list", "--all", "--json") == []
    assert "no live server" in user.refused("top")


def test_stacks_are_saved_when_a_script_fails_and_not_when_it_succeeds(user):
    script = user.script("""
        from monarch_hpc.actor import current_rank
        seconds = int(sys.argv[1])
        def work():
            if current_rank().rank == 1:
                time.sleep(0.3)
                raise ValueError
            time.sleep(seconds)
        probes = job.connect().m.spawn_procs({"gpus": 2}).spawn("probe", Probe)
        call = probes.run.call(work)
        call.get() if seconds else call.exception()
    """)
    user.run("monarch", "run", "--mesh", "m:2", script, 0)
    assert "No stacks were saved" in user.refused("stacks")
    for command in (["monarch", "run", "--mesh", "m:2"], ["python"]):
        user.run(*command, script, 600, status=1)
        others = [0, 2, 3] if len(command) > 1 else [0]
        assert sorted(places(user.json("stacks", "--json")["groups"])) == [
            ("procs", others, ["run", "work"]),
            ("procs", [1], []),
        ]


def test_stacks_are_saved_at_an_unhandled_fault_and_when_the_controller_is_killed(user):
    script = user.script("""
        from monarch_hpc import configure
        configure(fault_timeout="100ms")
        probes = job.connect().m.spawn_procs(name=sys.argv[1]).spawn("probe", Probe)
        probes.slice(hosts=0).run.broadcast(lambda: Path("began").touch() or time.sleep(600))
        wait_for("began")
        os.remove("began")
        probes.slice(hosts=1).run.broadcast(lambda: 1 / 0) if sys.argv[1] == "fault" else os.kill(os.getpid(), 9)
        time.sleep(600)
    """)
    handle = user.monarch("create", "-s", "local", "--mesh", "m:2")
    for end, status in (("fault", 1), ("kill", -9)):
        user.run("monarch", "run", "--server", handle, script, end, status=status)
        heading = f"{end} rank 0 (1 of 2) on "
        said = eventually(lambda h=heading: h in (text := user.monarch("stacks", "--saved", status=None)) and text)
        assert "time.sleep(600)" in said.partition(heading)[2].partition("\n\n")[0]


def test_a_dead_host_is_named_and_the_others_still_show(user):
    handle = user.monarch("create", "-s", "local", "--mesh", "m:2")
    user.monarch("info", "--wait", handle)
    assert user.monarch("stacks", handle) == "No procs are running."
    pids = [int(path.stem[4:]) for path in user.folder.glob("home/.monarch/local_cwd/*/*/run-0/pid-*.json")]
    os.kill(pids[0], signal.SIGKILL)
    assert len(user.json("stacks", "--json")["silent_hosts"]) == 1


@given(st.text(max_size=200))
def test_a_dump_is_read_whatever_surrounds_it(tmp_path_factory, junk):
    with open(tmp_path_factory.getbasetemp() / "dump", "w+") as file:
        faulthandler.dump_traceback(file, all_threads=True)
        file.seek(0)
        threads = parse_dump(junk + "\n" + file.read())
    assert "test_a_dump_is_read_whatever_surrounds_it" in [one.frames[-1][2] for one in threads if one.frames]
