"""`results=DIR`: a rerun does only what is missing."""

import os
import random
import shutil
import sys
import time
from collections import Counter

import pytest
from pools import notes, script
from shell import REPO, eventually

from monarch_hpc.pool import Pool

SWEEP = """
import dataclasses, enum, functools, helper

class Kind(enum.Enum):
    A = 1

@dataclasses.dataclass(frozen=True)
class Result:
    value: object
    @functools.cache
    def __call__(self):
        return "one"

OFFSET, NAMES = 100, {"a", "b", "c", "d"}

@functools.cache
def cached():
    return 7

def work(name, *args, **kwargs):
    import late
    note("ran", name)
    if name == "fails":
        raise KeyError(name)
    return Result((OFFSET, len(NAMES), helper.VALUE, late.VALUE, cached(), Kind.A))

def other(name, *args):
    note("ran", name)

with Pool(results="out", rerun="--rerun" in sys.argv) as pool:
    first = pool.submit(work, "first", {"x", "y", "z"}, Kind.A, rate=0.1)
    futures = [first, pool.submit(other, "dependent", [first]), pool.submit(other, "twin"), pool.submit(other, "twin")]
    futures += [pool.submit(other, "plain", 1), pool.submit(work, "fails")]
    assert type(first.result()) is Result
"""


def test_a_rerun_repeats_only_what_has_failed_or_changed(sh):
    def rerun(file="script.py", old="", new="", *flags):
        (sh.folder / "ran").unlink(missing_ok=True)
        text = (sh.folder / file).read_text()
        assert old in text
        sh.write(file, text.replace(old, new, 1))
        said = sh.run(sys.executable, "-B", "script.py", *flags).stderr
        return Counter(name for (name,) in notes(sh.folder / "ran")) - Counter(["fails"]), said

    script(sh, SWEEP)
    sh.write("helper.py", "from deeper import VALUE")
    sh.write("deeper.py", "VALUE = 1")
    sh.write("late.py", "VALUE = 1")
    everything, both = Counter(first=1, dependent=1, twin=2, plain=1), Counter(first=1, dependent=1)
    assert rerun() == (everything, "")
    assert rerun("script.py", "def work", "# A comment.\n\ndef work") == (
        {},
        f"monarch: reused 5 results from {sh.folder}/out.\n",
    )
    assert notes(sh.folder / "ran") == [["fails"]]
    assert rerun("script.py", '"plain", 1', '"plain", True')[0] == {"plain": 1}
    assert rerun("script.py", "rate=0.1", "rate=0.2")[0] == {"first": 1}
    assert rerun("script.py", "= 100", "= 200")[0] == both
    assert rerun("script.py", "return 7", "return 8")[0] == both
    assert rerun("script.py", '"one"', '"two"')[0] == both
    assert rerun("deeper.py", "1", "22")[0] == both
    assert rerun("late.py", "1", "22")[0] == both
    assert rerun("script.py", "", "", "--rerun")[0] == everything


@pytest.mark.leak_check
def test_arguments_that_share_parts_or_hold_cycles_have_keys(tmp_path):
    class Node:
        def __init__(self, parent=None):
            self.parent, self.children = parent, set()

    def is_reused():
        shared, root = [], Node()
        root.children = {Node(root), Node(root)}
        for _ in range(60):
            shared = [shared, shared]
        with Pool(scheduler="local", results=tmp_path / "out") as pool:
            futures = [pool.submit(lambda _: 1, value) for value in (shared, root)]
        return [future.result() and future.is_reused for future in futures]

    assert (is_reused(), is_reused()) == ([False] * 2, [True] * 2)


def test_after_a_kill_at_any_moment_only_unfinished_tasks_run_again(sh):
    body = """
    def work(n):
        note("ran", n)
        time.sleep(0.004)
        return n * n

    with Pool(2, results="out") as pool:
        for n, result in enumerate(pool.map(work, range(900))):
            assert result == n * n
            note("delivered", n)
    """
    dice, name, delivered = random.Random(0), script(sh, body), set()
    for _ in range(4):
        (sh.folder / "ran").unlink(missing_ok=True)
        run = sh.start(sys.executable, name)
        eventually(lambda: notes(sh.folder / "ran"))
        time.sleep(dice.uniform(0, 0.1))
        run.process.kill()
        run.process.wait()
        assert not delivered & {words[0] for words in notes(sh.folder / "ran")}
        delivered |= {words[0] for words in notes(sh.folder / "delivered")}
    assert delivered
    sh.run(sys.executable, name)
    assert notes(sh.folder / "delivered")[-1] == ["899"]


@pytest.mark.leak_check
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-40], lambda data: data[:-2] + b"?."])
def test_a_torn_or_damaged_record_costs_that_record_alone(tmp_path, damage):
    def reused():
        with Pool(1, scheduler="local", results=tmp_path / "out") as pool:
            futures = [pool.submit(pow, n, 9) for n in range(20, 30)]
        assert [future.result() for future in futures] == [n**9 for n in range(20, 30)]
        return sum(future.is_reused for future in futures)

    assert reused() == 0
    (file,) = (tmp_path / "out").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert (reused(), reused(), len(os.listdir(tmp_path / "out"))) == (9, 10, 2)


@pytest.mark.leak_check
def test_an_interrupted_rerun_does_not_bring_old_results_back(tmp_path):
    (data := tmp_path / "data").write_text("old")

    def read(**settings):
        with Pool(scheduler="local", results=tmp_path / "out", **settings) as pool:
            future = pool.submit(data.read_text)
        return future.exception() or future.result()

    assert read() == "old"
    data.unlink()
    assert isinstance(read(rerun=True), FileNotFoundError)
    data.write_text("new")
    assert read() == "new"


def test_a_full_disk_is_a_clear_error_and_keeps_what_was_kept(sh):
    body = """
    import subprocess
    from concurrent.futures import BrokenExecutor

    def sweep():
        with Pool(1, results="disk/out") as pool:
            return [pool.submit(bytes, 30_000 + n) for n in range(20)]

    os.mkdir("disk")
    subprocess.run("mount -t tmpfs -o size=256k,mode=755 none disk", shell=True, check=True)
    first = sweep()
    assert isinstance(first[-1].exception(), BrokenExecutor)
    print(first[-1].exception())
    subprocess.run("mount -o remount,size=2m disk", shell=True, check=True)
    second = sweep()
    assert [len(future.result()) for future in second] == list(range(30_000, 30_020))
    assert 0 < sum(not future.exception() for future in first) <= sum(future.is_reused for future in second) < 20
    """
    said = sh.run("unshare", "--map-root-user", "--mount", sys.executable, script(sh, body)).stdout
    assert "disk/out: No space left on device. Those that were kept before are intact" in said


def test_results_that_others_could_have_written_are_refused(tmp_path):
    (folder := tmp_path / "out").mkdir()
    folder.chmod(0o775)
    with pytest.raises(ValueError, match="chmod go-w"):
        Pool(results=folder)
    folder.chmod(0o755)
    (file := folder / "results-1.log").write_bytes(b"monarch-results 2\n")
    file.chmod(0o666)
    with pytest.raises(ValueError, match=r"Others can write to .*results-1\.log"):
        Pool(results=folder)
    file.chmod(0o644)
    with pytest.raises(ValueError, match="later version"):
        Pool(results=folder)


def test_version_1_of_the_results_still_opens(sh):
    shutil.copytree(REPO / "tests/stored/results", sh.folder / "out", copy_function=shutil.copyfile)
    for path in [sh.folder / "out", *(sh.folder / "out").iterdir()]:
        path.chmod(0o755)
    body = """
    with Pool(results="out") as pool:
        futures = [pool.submit(pow, 2, 10), pool.submit(sorted, {"b", "a"}, reverse=True)]
    print([(future.result(), future.is_reused) for future in futures])
    """
    assert sh.run(sys.executable, script(sh, body)).stdout == "[(1024, True), (['b', 'a'], True)]\n"
    sh.env["PATH"] += ":/usr/bin"
    assert (
        "(2 reused)"
        in sh.run("monarch", "map", "--results", "out", "--range", "1-2", "--", "echo", "kept", "{}").stderr
    )
    assert "kept 2\n" in (sh.folder / "out/output.txt").read_text()
