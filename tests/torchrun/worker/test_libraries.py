"""What libraries do as they load is each rank's own, and is done once where that is sure."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from shell import alive, eventually

SCRIPT = "import first, lib, report\nreport.finish(value=lib.value())"
LARGE = "sys.modules.update({f'{__name__}_{index}': sys for index in range(400)})\n"


def values(results):
    return [result["value"] for result in results]


@pytest.fixture(autouse=True)
def first(job):
    job.library("first", LARGE)


@pytest.mark.quick
def test_a_library_loads_once_and_prints_and_exits_in_each_rank(job):
    job.library(
        "lib",
        "import atexit, signal, warnings\nprint('hello'); warnings.warn('careful'); atexit.register(print, 'bye')\n"
        "signal.signal(signal.SIGUSR1, print); signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "value = lambda: signal.getsignal(signal.SIGUSR1) is print",
    )
    assert values(job.run(SCRIPT, restarts=0)) == [True, True]
    assert sorted(job.done.stdout.split()) == ["bye", "bye", "hello", "hello"]
    assert job.done.stderr.count("UserWarning: careful") == 2
    assert job.imports("lib") == 1


@pytest.mark.parametrize(
    ("reading", "expected", "is_kept"),
    [
        ("os.getenv('RANK')", "0101", True),
        ("os.environ['TORCHELASTIC_RESTART_COUNT']", "0011", True),
        ("dict(os.environ)['LOCAL_RANK']", "0101", False),
        ("__import__('ctypes').string_at(getenv(b'RANK')).decode()", "0101", False),
    ],
)
def test_a_library_reads_each_ranks_own_variables(job, reading, expected, is_kept):
    native = "import ctypes\ngetenv = ctypes.CDLL(None).getenv\ngetenv.restype = ctypes.c_void_p\n"
    job.library("lib", f"{native * ('ctypes' in reading)}seen = {reading}\nvalue = lambda: seen")
    assert "".join(values(job.run(SCRIPT))) == expected
    assert job.imports("first") == 1
    assert (job.imports("lib") == 1) == is_kept


def test_a_name_that_a_library_makes_of_its_pid_is_each_ranks_own(job):
    job.library("lib", "name = f'log-{os.getpid()}'\nvalue = lambda: name")
    names = values(job.run(SCRIPT))
    assert names[0] != names[1]
    assert job.imports("lib") == 1


def test_the_libraries_after_wandb_are_preloaded_without_it(job):
    job.library("wandb", "pid = os.getpid()")
    job.library("lib", "value = lambda: sys.modules['wandb'].pid == os.getpid()")
    assert values(job.run(f"import wandb\n{SCRIPT}")) == [True] * 4
    assert (job.imports("wandb"), job.imports("lib")) == (4, 1)


# Each library's `value` is true only in the process that has loaded it.
UNFORKABLE = {
    "starts CUDA": "sys.modules['torch.cuda'] = type('cuda', (), {'is_initialized': lambda: True})",
    "starts a thread": "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
    "starts a process": "import time\nif not os.fork(): time.sleep(99)",
    "leaves socket": "import socket; kept = socket.socketpair()",
    "train.py open": "kept = open('train.py')",
    "maps shared memory": "import mmap; kept = mmap.mmap(-1, 10)",
    "sets a timer": "import signal; signal.alarm(99)",
    "temporary folder": "import tempfile; os.rmdir(tempfile.mkdtemp())",
    "keeps its pid": "kept = os.getpid()",
    "random bytes": "import uuid; kept = uuid.uuid4()",
    "draws random numbers": "import random; kept = random.Random().random()",
    "seeds or draws": "import random; random.seed(3)",
    "no installed library": "import report",
    "sets RANK": "os.environ['RANK'] = os.environ['RANK']",
}


@pytest.mark.parametrize(("why", "text"), UNFORKABLE.items(), ids=UNFORKABLE)
def test_each_rank_imports_a_library_that_no_fork_may_follow(job, why, text):
    job.library("lib", f"{text}\nhome = os.readlink('/proc/self')\nvalue = lambda: home == str(os.getpid())")
    assert values(job.run(SCRIPT, restarts=0)) == [True, True]
    assert why in job.preloaded()
    assert job.imports("first") == 1


@pytest.mark.parametrize(
    ("text", "status"), [("raise KeyError('sad')", 1), ("sys.exit(7)", 7), ("os.kill(0, 11)", 128 + signal.SIGSEGV)]
)
def test_a_library_that_fails_does_so_in_the_script(job, text, status):
    job.library("lib", text)
    job.run(SCRIPT, restarts=0, status=status)
    assert status == 7 or 'train.py", line 1' in job.done.stderr
    assert "preloader.py" not in job.done.stderr


def test_unseeded_generators_differ_among_ranks_and_attempts(job):
    job.library(
        "lib",
        "import random\nown, fixed = random.Random(), random.Random(1)\n"
        "value = lambda: [random.random(), own.random(), fixed.random()]",
    )
    drawn = zip(*values(job.run(SCRIPT)), strict=True)
    assert [len(set(column)) for column in drawn] == [4, 4, 1]
    assert job.imports("lib") == 1


def test_a_restart_sees_edits_and_imports_only_what_is_new(job):
    job.library("lib", LARGE + "with open('config') as file: seen = file.read()")
    job.library("old")
    job.library("new")
    job.sh.write("config", "before")
    job.sh.write("model.py", "import old\nSIZE = 1")
    script = """
        import first, model, lib, os, pathlib, report, time
        if os.environ["RANK"] == "0" and model.SIZE == 1:
            while not os.path.exists("result-0-1"):
                time.sleep(0.01)
            pathlib.Path("model.py").write_text("import new\\nSIZE = 22")
        if os.environ["RANK"] == "0" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            pathlib.Path("config").write_text("after")
        report.finish(value=[model.SIZE, lib.seen])
        """
    assert values(job.run(script, restarts=2))[::2] == [[1, "before"], [22, "before"], [22, "after"]]
    assert [job.imports(name) for name in ("first", "old")] == [1, 1]


def test_variables_that_the_script_sets_reach_only_later_imports(job):
    job.library("lib", "seen = os.environ.get('DEVICE'), os.environ.get('MODE')")
    script = """
        import os, first
        before = os.environ.get("DEVICE")
        os.environ["DEVICE"] = os.environ["LOCAL_RANK"]
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "2":
            os.environ["MODE"] = "careful"
        import lib, report
        report.finish(value=[before, *lib.seen])
        """
    expected = [[None, rank, mode] for mode in (None, None, "careful") for rank in "01"]
    assert values(job.run(script, restarts=2)) == expected
    assert (job.imports("first"), job.imports("lib")) == (1, 4)


def test_a_librarys_variable_is_seen_only_after_its_import(job):
    job.library("early", "os.environ['EARLY'] = 'set'")
    job.library("lib", "seen = os.environ['COPY']; os.environ['LATE'] = 'set'")
    script = """
        import os, early, report
        late = os.environ.get("LATE")
        os.environ["COPY"] = os.environ.get("EARLY", "unset")
        import lib
        report.finish(value=[late, lib.seen])
        """
    assert values(job.run(script, restarts=0)) == [[None, "set"]] * 2
    assert job.imports("early") <= 2


@pytest.mark.parametrize("reading", ["os.path.exists('note')", "bool(__import__('pathlib').Path('note').read_text())"])
def test_a_library_finds_a_file_that_the_script_has_written(job, reading):
    job.library("lib", f"seen = {reading}\nvalue = lambda: seen")
    assert values(job.run(f"with open('note', 'a') as file: file.write('x')\n{SCRIPT}", restarts=0)) == [True, True]
    assert "the script may have written" in job.preloaded()


def test_native_code_that_names_the_rank_loads_for_each_rank(job):
    native = next(Path(psutil.__file__).parent.glob("*.so"))
    (job.sh.folder / "site-packages/native.so").write_bytes(native.read_bytes() + b"RANK\0")
    job.library(
        "lib",
        "import ctypes, subprocess\nctypes.CDLL(os.path.dirname(__file__) + '/native.so')\n"
        "seen = subprocess.getoutput('echo $RANK')\nvalue = lambda: seen",
    )
    assert "".join(values(job.run(SCRIPT))) == "0101"
    assert job.imports("lib") == 1


def test_the_users_sitecustomize_sees_each_rank(job):
    job.library("lib", "seen = os.environ['MODE']")
    job.sh.write("own/sitecustomize.py", "import os\nrank = os.environ['RANK']\nos.environ['MODE'] = 'site'")
    script = """
        import first, os, sys
        os.environ.setdefault("MODE", "script")
        import lib, report
        report.finish(value=sys.modules["sitecustomize"].rank + lib.seen)
        """
    assert values(job.run(script, PYTHONPATH="own:" + job.sh.env["PYTHONPATH"])) == ["0site", "1site"] * 2
    assert "import first" in job.preloaded()


HANGING = "import time\nwith open('pid', 'w') as file: file.write(os.readlink('/proc/self'))\n"


def pid_in(path):
    return int(eventually(lambda: path.exists() and path.read_text()))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stop_during_an_import_leaves_nothing(job, number):
    job.library("lib", f"{HANGING}time.sleep(999)")
    run = job.sh.start(*job.words(SCRIPT))
    pid = pid_in(job.sh.folder / "pid")
    run.process.send_signal(number)
    run.finish(-number if number == signal.SIGKILL else 128 + number)
    eventually(lambda: not alive(pid))


@pytest.mark.parametrize("waiting", ["lib", "script"])
def test_the_run_outlives_its_preloader(job, waiting):
    wait = "while not os.path.exists('go'): time.sleep(0.01)\n"
    job.library("lib", HANGING + wait * (waiting == "lib") + "value = lambda: os.environ['RANK']")
    run = job.sh.start(*job.words(f"import first, lib, os, time, report\nopen('begun', 'w').close()\n{wait}{SCRIPT}"))
    pid = pid_in(job.sh.folder / "pid")
    eventually(lambda: waiting == "lib" or (job.sh.folder / "begun").exists())
    os.kill(pid, signal.SIGKILL)
    job.sh.touch("go")
    run.finish()
    assert values(job.results())[-2:] == ["0", "1"]


def test_an_import_that_hangs_is_tried_anew_on_a_restart(job):
    job.library(
        "lib", "import time\nif not os.path.exists('go'):\n    open('go', 'w').close(); time.sleep(999)\nvalue = int"
    )
    assert values(job.run(SCRIPT, "--hang-timeout", "3")) == [0, 0]
