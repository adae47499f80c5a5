import json
import re

import pytest
from jupyter import Kernel
from shell import EXAMPLES, alive, eventually

START = """
    import os, time
    from monarch_hpc import job
    from monarch_hpc.actor import Actor, current_rank, endpoint
    hosts = job.connect("lab").m
    procs = await hosts.spawn_procs({"gpus": 1})
"""
COUNTER = """
    class Counter(Actor):
        count = 0
        @endpoint
        def add(self, amount):
            self.count += amount * {factor}
            print("count", self.count)
            return self.count
        @endpoint
        def run(self, function):
            return function()
    counters = procs.spawn("counters", Counter)
"""


@pytest.fixture
def kernel(user):
    kernel = Kernel(user)
    yield kernel
    kernel.close()


def rows(cell):
    return [re.findall(r"<t[dh]>(.*?)</t[dh]>", row) for row in re.findall(r"<tr>.*?</tr>", cell.html)]


def test_a_kernel_spawns_prints_fails_interrupts_redefines_and_reattaches(user, kernel):
    user.monarch("create", "-s", "local", "--mesh", "m:2", "--name", "lab")
    kernel.run(START)
    kernel.run(COUNTER.format(factor=1))
    for count, call in enumerate(["await counters.add.call(1)", "counters.add.call(1).get()"], 1):
        cell = kernel.run(call)
        assert sorted(cell.stdout.splitlines()) == [f"[procs {rank}] count {count}" for rank in (0, 1)]
        assert not cell.stderr
        assert rows(cell) == [
            ["rank", "hosts", "gpus", "value"],
            ["0", "0", "0", str(count)],
            ["1", "1", "0", str(count)],
        ]
    assert "&lt;b&gt;" in kernel.run("await counters.run.call(lambda: '<b>')").html
    assert "self.count += amount * 1" in kernel.run("await counters.add.call(None)", fails=True).error

    for wait in ("call.get()", "await call"):
        kernel.run("call = counters.slice(hosts=0).run.call(lambda: [time.sleep(0.01) for _ in iter(int, 1)])")
        code = f"counters.slice(hosts=1).run.broadcast(lambda: time.sleep(0.3) or print('waiting'))\n{wait}"
        error = kernel.run(code, fails=True, on_output=lambda cell: kernel.interrupt()).error
        assert error.startswith(("KeyboardInterrupt", "CancelledError"))
        assert kernel.run("call.cancel(interrupt=True)").value == "True"
    assert kernel.run("(await counters.add.call(1)).values()").value == "[3, 3]"

    kernel.run("old = counters")
    kernel.run(COUNTER.format(factor=10))
    assert kernel.run("[(await one.add.call(1)).values() for one in (old, counters)]").value == "[[4, 4], [10, 10]]"

    def debug(cell):
        said = user.type_in("attach counters 1\nl\nc\n", "monarch", "debug", "lab")
        assert "return 'from the cell'" in said

    kernel.run("def stop():\n    breakpoint()\n    return 'from the cell'")
    assert "To attach" in kernel.run("await counters.slice(hosts=1).run.call(stop)", on_output=debug).stderr

    cell = kernel.run("await counters.slice(hosts=1).run.call(lambda: os._exit(3))", fails=True)
    assert "exited with status 3" in cell.error
    assert [row[-1] for row in rows(kernel.run("procs"))] == ["state", "live", "failed"]
    assert [row[-1] for mesh in ("counters", "hosts") for row in rows(kernel.run(mesh))[1:]] == [
        "live",
        "failed",
        "live",
        "live",
    ]

    for now in (False, True):
        pid = int(kernel.run("await counters.slice(hosts=0).run.call_one(os.getpid)").value)
        kernel.restart(now)
        kernel.run(START)
        kernel.run(COUNTER.format(factor=1))
        assert kernel.run("(await counters.add.call(5)).values()").value == "[5, 5]"
        eventually(lambda pid=pid: not alive(pid))


def test_the_example_notebook_runs(kernel):
    cells = json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]
    _, added, failed, _ = [kernel.run("".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
    assert sorted(added.stdout.splitlines()) == ["my total is 10", "my total is 20"]
    assert "self.total += amount" in failed.stdout
    assert [row[-1] for row in rows(failed)] == ["value", "11", "22"]


def test_cells_are_one_module_in_a_proc(kernel):
    kernel.run("""
        import inspect, multiprocessing, os
        from os import environ
        from monarch_hpc.actor import Actor, endpoint, this_host
        procs, SEEN = this_host().spawn_procs(), []
    """)
    kernel.run(COUNTER.format(factor=1))
    kernel.run("""
        def check():
            SEEN.append(1)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(scale, [2]), len(SEEN), environ is os.environ, inspect.getsource(scale).split()[-1]
    """)
    for factor in (1, 2):
        kernel.run(f"def scale(x):\n    return x * {factor}")
        assert kernel.run("await counters.run.call_one(check)").value == f"([{2 * factor}], {factor}, True, '{factor}')"
