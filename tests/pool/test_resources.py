"""What a task holds, what it sees, and how its arguments get to it."""

import functools
import json
import os
import sys
import sysconfig

import numpy
import psutil
import pytest
from pools import script
from shell import REPO, eventually

pytestmark = pytest.mark.leak_check


@pytest.mark.parametrize(
    ("options", "lack"),
    [({"cpus": 9999}, "9999 CPUs"), ({"gpus": 99}, "99 GPUs"), ({"mem": "999T"}, "MiB"), ({"ranks": 9999}, "ranks")],
)
def test_a_task_that_no_host_could_hold_fails_at_once(pool, options, lack):
    with pytest.raises(ValueError, match=lack):
        pool.options(**options).submit(int).result()
    assert pool.submit(int).result() == 0


def test_a_task_sees_only_its_own_gpus_and_shares_meet_on_one(sh):
    body = """
    def meet(name, count):
        note(name, "here")
        until(lambda: len(notes(name)) >= count)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()

    with Pool() as pool:
        def seen(name, gpus, count):
            futures = [pool.options(gpus=gpus, cpus=0.1).submit(meet, name, count) for _ in range(count)]
            return [future.result() for future in futures]

        rounds = [seen("a", 1, 2), seen("b", 0, 1), seen("c", 0.25, 6), seen("d", 1, 2), seen("e", 2, 1)]
        print(json.dumps([sorted(gpus for gpus, _ in found) for found in rounds]))
        until(lambda: not any(os.path.exists(f"/proc/{pid}") for _, pid in rounds[2]))  # They would keep their memory.
    """
    seen = sh.json_of(sys.executable, script(sh, body), CUDA_VISIBLE_DEVICES="GPU-a,GPU-b")
    assert seen == [["GPU-a", "GPU-b"], [""], ["GPU-a"] * 4 + ["GPU-b"] * 2, ["GPU-a", "GPU-b"], ["GPU-a,GPU-b"]]


def test_thread_pools_and_inner_pools_fit_a_tasks_cores(sh):
    body = """
    import multiprocessing, torch

    def double(n):
        return 2 * n

    def look():
        with Pool() as inner, multiprocessing.Pool() as processes:
            doubled = [*inner.map(double, [1]), *processes.map(double, [2])]
            sizes = [inner.width(), processes._processes, torch.get_num_threads()]
        return doubled, {*sizes, *(int(os.environ[f"{name}_NUM_THREADS"]) for name in ("OMP", "MKL", "NUMBA"))}

    with Pool() as pool:
        print([pool.options(cpus=cpus).submit(look).result() for cpus in (1, 2)])
    """
    done = sh.run(sys.executable, script(sh, body), OMP_NUM_THREADS=64, MKL_NUM_THREADS=64)
    assert done.stdout == "[([2, 4], {1}), ([2, 4], {2})]\n"


def test_each_task_gets_its_arguments_and_the_scripts_globals_as_they_were(sh):
    body = """
    import concurrent.futures, dataclasses

    @dataclasses.dataclass
    class Point:
        x: int
        def scaled(self):
            return Point(self.x * scale)

    def look(gate, items):
        return scale, dict(settings), items, late()

    settings, items, futures = {}, [], []
    with Pool(1) as pool:
        assert isinstance(pool.submit(look, 0, 0).exception(), NameError)
        late, gates = lambda: "late", [concurrent.futures.Future() for _ in range(3)]
        for scale in range(3):
            settings["n"] = scale
            items.append(scale)
            futures.append(pool.submit(look, gates[scale], items))
        for gate, future in zip(gates[::-1], futures[::-1]):
            gate.set_result(None)
            future.result()
        print(json.dumps([future.result() for future in futures]))
        assert [pool.submit(Point.scaled, Point(2)).result() for scale in (5,)] == [Point(4)]
    """
    expected = [[n, {"n": n}, list(range(n + 1)), "late"] for n in range(3)]
    assert sh.json_of(sys.executable, script(sh, body)) == expected


@pytest.mark.parametrize("size", [10, 100_000, 1_000_000])
def test_no_task_sees_what_another_or_the_script_does_to_an_argument(pool, size):
    def spoil(array, twin):
        assert array is twin[0]
        before = array.sum()
        array += 1
        return before, array

    array, futures = numpy.zeros(size), []
    for step in range(6):
        array[size // 2 + 1] = step // 2
        futures.append(pool.submit(spoil, array, [array]))
    assert [future.result()[0] for future in futures] == [0, 0, 1, 1, 2, 2]
    assert futures[-1].result()[1].sum() == size + 2
    bound = functools.partial(lambda seen, item: seen.append(item) or len(seen), [])
    calls = 0

    def count(_):
        nonlocal calls
        return (calls := calls + 1)

    assert {*pool.map(bound, range(300)), *pool.map(count, range(300))} == {1}


def held_by_agent():
    (agent,) = [one for one in psutil.Process().children(recursive=True) if one.name().startswith("pool-agent")]
    links = [f"/proc/{agent.pid}/fd/{fd}" for fd in os.listdir(f"/proc/{agent.pid}/fd")]
    return sum(os.stat(link).st_size for link in links if os.path.exists(link) and "blob" in os.readlink(link))


@pytest.mark.parametrize(
    "make",
    [
        lambda: os.urandom(1 << 21),
        lambda: "é" * (1 << 20),
        lambda: numpy.arange(1 << 18),
        lambda: [f"{n:018}" for n in range(100_000)],
    ],
)
def test_a_large_argument_crosses_to_a_host_once_and_leaves_it_again(pool, tmp_path, make):
    def pick(settings, table):
        while not (tmp_path / "go").exists() and settings["n"] == 29:
            pass
        return table[settings["n"]]

    table = make()
    futures = [pool.submit(pick, {"n": n, "name": "x" * n}, table) for n in range(30)]
    assert [future.result() for future in futures[:-1]] == list(table[:29])
    assert 1 << 20 < held_by_agent() <= 2 * 2.2e6  # The first task does not know yet which argument is shared.
    (tmp_path / "go").touch()
    futures[-1].result()
    for _ in range(3):
        pool.submit(len, os.urandom(70_000)).result()
    eventually(lambda: held_by_agent() < 1 << 20)


def test_map_shows_its_progress_on_request(sh):
    body = "print(len(list(Pool(1).map(time.sleep, [0.05] * 20, progress=True))))"
    done = sh.run(sys.executable, script(sh, body), FORCE_COLOR=1, COLUMNS=160, TERM="xterm")
    assert json.loads(done.stdout) == 20
    assert "1 running" in done.stderr
    assert "0 failed; at most 1 run at once" in done.stderr


def test_ranks_form_a_world_for_mpi_and_torch_and_fail_by_their_first_cause(sh):
    body = """
    def with_mpi():
        from mpi4py import MPI
        return MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank), os.environ["LOCAL_RANK"], os.environ["GROUP_RANK"]

    def with_torch(dies):
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dies and dist.get_rank() == 1:
            os._exit(7)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    import torch
    with Pool() as pool:
        three = pool.options(ranks=3, cpus=0.5)
        print(three.submit(with_mpi).result(), three.submit(with_torch, False).result())
        print(three.submit(with_torch, True).exception())
        print(pool.options(ranks=1).submit(os.getenv, "WORLD_SIZE").result())
    """
    lines = sh.run("monarch", "run", "--mesh", "hosts:2", script(sh, body), MONARCH_CPUS=1).stdout.splitlines()
    assert lines[0] == "[(3, '0', '0'), (3, '1', '0'), (3, '0', '1')] [3.0, 3.0, 3.0]"
    assert "(rank 1)" in lines[1]
    assert "status 7" in lines[1]
    assert lines[-1] == "['1']"


def test_an_mpi_that_makes_each_rank_its_own_world_is_a_clear_error(sh):
    """Open MPI does that. Here MPICH does, since it is not told of its launcher."""
    body = """
    def work():
        for name in ("PMI_FD", "PMI_RANK", "PMI_SIZE"):
            del os.environ[name]
        from mpi4py import MPI
        return MPI.COMM_WORLD.allreduce(1)

    print(Pool().options(ranks=2, cpus=0.5).submit(work).exception())
    """
    assert "a world of 1 and not of 2. Install MPICH" in sh.run(sys.executable, script(sh, body)).stdout


def test_workers_keep_the_order_of_several_site_folders(sh):
    """A venv that sees the system's packages has two, and a `.pth` file adds folders between them."""
    sh.run(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", "env")
    (site,) = sh.folder.glob("env/lib/python3.??/site-packages")
    (site / "outer.pth").write_text(f"{sysconfig.get_path('purelib')}\n{REPO}\n")
    body = "print(Pool().submit(lambda: sys.path).result()[: len(sys.path)] == sys.path)"
    assert sh.run("env/bin/python", script(sh, body)).stdout == "True\n"
