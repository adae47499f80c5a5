"""The pool as `concurrent.futures` code sees it."""

import asyncio
import concurrent.futures
import gc
import itertools
import os
import sys
import threading
import time
import weakref
from concurrent.futures import BrokenExecutor, CancelledError

import pytest
from pools import note, notes, script, wait_for
from shell import alive, eventually

from monarch_hpc.pool import Pool, TaskCrashed

pytestmark = [pytest.mark.quick, pytest.mark.leak_check]


def test_futures_are_those_of_the_standard_library(pool, tmp_path):
    slow, quick, heard = pool.submit(wait_for, tmp_path / "go"), pool.submit(pow, 2, exp=5), []
    slow.add_done_callback(heard.append)
    assert isinstance(pool, concurrent.futures.Executor)
    assert isinstance(quick, concurrent.futures.Future)
    assert concurrent.futures.wait([slow, quick], return_when="FIRST_COMPLETED") == ({quick}, {slow})
    with pytest.raises(concurrent.futures.TimeoutError):
        slow.result(0.01)
    (tmp_path / "go").touch()
    assert list(concurrent.futures.as_completed([slow, quick]))[-1] in (slow, quick)
    assert eventually(lambda: heard) == [slow]

    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool.options(cpus=0.5), divmod, 7, 2)

    assert (quick.result(), asyncio.run(main())) == (32, (3, 1))


def test_only_tasks_that_have_not_begun_can_be_cancelled(tmp_path):
    with Pool(1, scheduler="local") as pool:
        first, *rest = [
            pool.submit(lambda n: (note(tmp_path / "ran", n), wait_for(tmp_path / "go")), n) for n in range(5)
        ]
        eventually(lambda: notes(tmp_path / "ran"))
        assert pool.status()[:5] == (4, 1, 0, 0, 1)
        eventually(lambda: pool.status().reason == "at most 1 run at once")
        assert (first.cancel(), rest[0].cancel()) == (False, True)
        assert concurrent.futures.wait([rest[0]], 30).done == {rest[0]}
        pool.shutdown(wait=False, cancel_futures=True)
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(int)
        (tmp_path / "go").touch()
    assert first.result()
    assert all(future.cancelled() for future in rest)
    assert notes(tmp_path / "ran") == [["0"]]


def test_an_executor_of_options_shuts_down_alone(pool, tmp_path):
    other = pool.submit(wait_for, tmp_path / "go")
    with pool.options(retries=1) as own:
        future = own.options(cpus=0.5).submit(time.sleep, 0.05)
    assert (future.done(), other.done(), pool.submit(abs, -1).result()) == (True, False, 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        own.map(abs, [1])


def test_kill_and_terminate_end_running_tasks_with_their_children(pool, tmp_path):
    def spawn():
        note(tmp_path / "pids", os.getpid(), os.posix_spawnp("sleep", ["sleep", "1000"], os.environ))
        sum(itertools.repeat(1))  # It never lets go of the GIL.

    first = pool.options(retries=3).submit(spawn)
    eventually(lambda: notes(tmp_path / "pids"))
    pool.kill(first)
    assert isinstance(first.exception(), TaskCrashed)
    running, waiting = [pool.options(cpus=0.5).submit(spawn) for _ in range(2)], pool.submit(int)
    eventually(lambda: len(notes(tmp_path / "pids")) == 3)
    pool.terminate()
    assert [type(future.exception()) for future in running] == [BrokenExecutor] * 2
    assert waiting.cancelled()
    eventually(lambda: not any(alive(int(pid)) for pids in notes(tmp_path / "pids") for pid in pids))


def test_map_keeps_the_order_and_raises_in_place(pool):
    assert list(pool.map(divmod, range(20_000), itertools.repeat(7), chunksize=9)) == [
        divmod(n, 7) for n in range(20_000)
    ]
    assert sorted(pool.map(abs, range(-9000, 0), ordered=False)) == list(range(1, 9001))
    results = pool.map(abs, items := list(range(20_000)))
    items.clear()
    assert len(list(results)) == 20_000
    results = pool.map(lambda n: 6 // n, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
    results = pool.map(abs, (6 // n for n in [-3, 0]))
    assert next(results) == 2
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(concurrent.futures.TimeoutError):
        list(pool.map(time.sleep, [0, 1000], timeout=0.2))


def test_map_reads_lazily_and_frees_what_it_has_delivered(pool):
    class Result:
        pass

    read, living = itertools.count(), weakref.WeakSet()
    for result in itertools.islice(pool.map(lambda _: Result(), read), 20_000):
        living.add(result)
    assert next(read) < 30_000
    assert len(living) < 5000
    read = itertools.count()
    assert next(pool.map(abs, read, buffersize=3)) == 0
    assert next(read) == 3


def test_a_map_whose_results_nobody_takes_runs_to_its_end(tmp_path):
    with Pool(scheduler="local") as pool:
        pool.map(lambda n: n % 1000 or note(tmp_path / "ran", n), iter(range(10_001)))
        later, endless = pool.map(abs, range(10_000)), pool.map(abs, itertools.count())
        assert next(endless) == next(later) == 0
    assert len(notes(tmp_path / "ran")) == 11
    assert list(later) == list(range(1, 10_000))


def test_an_error_is_not_held_up_by_an_endless_map():
    with pytest.raises(KeyError), Pool(scheduler="local") as pool:
        pool.map(abs, itertools.count())
        raise KeyError


def test_a_callback_never_runs_on_the_thread_that_waits(pool):
    lock, threads = threading.Lock(), []

    def callback(_):
        with lock:
            threads.append(threading.current_thread())

    assert pool.submit(int).result() == 0
    (future := pool.submit(time.sleep, 0.005)).add_done_callback(callback)
    with lock:
        future.result()
    assert len(eventually(lambda: threads)) == 1


def test_kill_hits_no_other_task():
    with Pool(1, scheduler="local") as pool:
        for step in range(40):
            victim, innocent = pool.submit(time.sleep, 0.0001 * step), pool.submit(lambda: time.sleep(0.002))
            time.sleep(0.002)
            pool.kill(victim)
            assert innocent.exception() is None


def test_a_long_task_holds_up_neither_results_nor_tasks_in_its_batch(pool, tmp_path):
    def work(n):
        if n == 5000:
            os.system(f"(until [ -e {tmp_path}/go ]; do sleep 0.05; done; kill -USR1 {os.getpid()}) &")
            import ctypes
            import signal

            signal.signal(signal.SIGUSR1, lambda *_: None)
            ctypes.PyDLL(None).pause()  # With the GIL held.
        return n

    small = pool.options(cpus=0.5)
    futures = [small.submit(work, n) for n in range(10_000)]
    long = futures.pop(5000)
    assert not concurrent.futures.wait(futures, 60).not_done
    assert not long.done()
    (tmp_path / "go").touch()
    assert long.result() == 5000

    (tmp_path / "go").unlink()

    def items():
        yield from range(20_000)
        (tmp_path / "go").touch()

    assert sum(small.map(work, items())) == sum(range(20_000))


def test_futures_among_the_arguments_are_waited_for(pool, tmp_path):
    gate, three = concurrent.futures.Future(), pool.submit(abs, -3)
    whole = pool.submit(
        lambda *args, **kwargs: (args, kwargs), three, [three, (gate,)], key={"a": pool.submit(str, three)}
    )
    eventually(lambda: pool.status().reason == "waiting for the results of other tasks")
    gate.set_result(b"x" * 100_000)
    assert whole.result() == ((3, [3, (b"x" * 100_000,)]), {"key": {"a": "3"}})
    with pytest.raises(ZeroDivisionError):
        pool.submit(abs, pool.submit(abs, pool.submit(divmod, 1, 0))).result()
    dependent = pool.submit(abs, gate := concurrent.futures.Future())
    gate.cancel()
    with pytest.raises(CancelledError):
        dependent.result()
    chain = 0
    for _ in range(1500):
        chain = pool.submit(sum, [chain, 1])
    assert chain.result() == 1500


def test_workers_are_set_up_once_and_renewed_on_request(tmp_path):
    def setup(value):
        os.environ["VALUE"] = value
        note(tmp_path / "started", os.getpid())

    with Pool(1, scheduler="local", initializer=setup, initargs=["v"], max_tasks_per_child=40) as pool:
        ran = list(pool.map(lambda _: (str(os.getpid()), os.environ["VALUE"]), range(100)))
    assert ran == [(pid, "v") for (pid,) in notes(tmp_path / "started") for _ in range(40)][:100]


def test_an_initializer_that_raises_breaks_the_pool():
    with Pool(scheduler="local", initializer=divmod, initargs=(1, 0)) as pool:
        with pytest.raises(BrokenExecutor, match=r"(?s)initializer failed.*ZeroDivisionError"):
            pool.submit(int).result()
        with pytest.raises(BrokenExecutor):
            pool.submit(int)


def test_threads_and_callbacks_may_submit(pool):
    chained, results = concurrent.futures.Future(), {}
    pool.submit(abs, -1).add_done_callback(lambda done: chained.set_result(pool.submit(str, done.result())))

    def work(key):
        results[key] = [future.result() for future in [pool.submit(max, n, key) for n in range(500)]]

    threads = [threading.Thread(target=work, args=(key,)) for key in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {key: [max(n, key) for n in range(500)] for key in range(4)}
    assert chained.result().result() == "1"


def test_a_pool_that_is_dropped_finishes_its_tasks_and_ends():
    future = Pool(scheduler="local").submit(os.getpid)
    gc.collect()
    eventually(lambda: not alive(future.result()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda pool: Pool(0), "max_workers must be"),
        (lambda pool: Pool(max_hosts=2), 'Add scheduler="slurm"'),
        (lambda pool: Pool(scheduler="pbs"), "Unknown scheduler"),
        (lambda pool: pool.options(gpu=1), "Did you mean 'gpus'"),
        (lambda pool: pool.options(gpus=1.5), "neither a whole number"),
        (lambda pool: pool.options(cpus=0), "cpus: "),
        (lambda pool: pool.options(mem="lots"), "not an amount of memory"),
        (lambda pool: pool.options(time="soon"), "not a time"),
        (lambda pool: pool.options(retries=-1), "retries: "),
    ],
)
def test_a_wrong_argument_is_named(pool, make, message):
    with pytest.raises(ValueError, match=message):
        make(pool)


def test_the_end_of_a_script_waits_for_its_tasks(sh):
    body = "Pool(1).map(lambda n: (time.sleep(0.1), note('ran', n)), range(3))"
    assert not sh.run(sys.executable, script(sh, body)).stderr
    assert notes(sh.folder / "ran") == [["0"], ["1"], ["2"]]
