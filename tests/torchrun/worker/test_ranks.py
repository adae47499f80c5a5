"""A forked rank is like a Python that has just started on the script."""

import json
import sys

import pytest

FACTS = """
import lib
import gc, json, multiprocessing, os, signal, subprocess, sys, threading, traceback, warnings

def own(variables):
    return {name: value for name, value in variables.items() if name.startswith(("PYTHON", "PYTORCH", "MONARCH_RANK"))}

def child(queue):
    queue.put(sys.modules[__name__].__name__)

if __name__ == "__main__":
    names = {name: type(value).__name__ for name, value in globals().items() if name.startswith("__")}
    printed = subprocess.check_output(["env"], text=True).splitlines()
    inherited = dict(line.split("=", 1) for line in printed if "=" in line)
    facts = [
        names, __file__, __package__, sys.argv, sys.orig_argv[1:], sys.path, str(sys.flags), own(os.environ),
        own(inherited), inherited["RANK"], len(traceback.extract_stack()), gc.isenabled(), str(warnings.filters),
        sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), str(signal.getsignal(signal.SIGTERM)),
        [thread.name for thread in threading.enumerate()], sys.stdout.write_through, str(os.getpid), sys.gettrace(),
        subprocess.check_output(["sh", "-c", "echo /proc/self/fd/*"], close_fds=False, text=True),
    ]
    for method in ("fork", "spawn"):
        context = multiprocessing.get_context(method)
        process = context.Process(target=child, args=[queue := context.SimpleQueue()])
        process.start()
        facts.append(queue.get())
        process.join()
    unclosed = open("facts" + os.environ["RANK"], "w")
    unclosed.write(json.dumps(facts))
"""


@pytest.mark.parametrize("program", [["package/train.py"], ["-m", "package.train"]], ids=["file", "module"])
def test_a_rank_is_like_plain_python(job, program):
    job.library("lib")
    job.sh.write("package/train.py", FACTS)
    facts = job.sh.folder / "facts1"
    job.sh.run(sys.executable, "-u", *program, "--size", "3", RANK=1)
    expected = json.loads(facts.read_text())
    facts.unlink()
    job.sh.monarch("torchrun", "--nproc-per-node", 2, *program, "--size", "3")
    assert json.loads(facts.read_text()) == expected
    assert job.preloaded().startswith("import lib\n")


@pytest.mark.parametrize("folder", ["", "own/"], ids=["beside the script", "on PYTHONPATH"])
def test_the_users_files_hide_standard_modules(job, folder):
    job.library("lib")
    for name in ("random", "socket"):
        job.sh.write(f"{folder}{name}.py", "OWN = True")
    script = "import lib, random, socket, report\nreport.finish(own=random.OWN and socket.OWN)"
    job.sh.write("python", f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:own" exec {sys.executable} "$@"')
    assert job.run(script, restarts=0, **{"PYTHON_EXEC": "./python"} if folder else {}) == [{"own": True}] * 2


def test_pdb_works_in_a_forked_rank(job):
    job.library("lib")
    job.sh.write("train.py", "import lib, pdb\nsize = 6\npdb.set_trace()\nprint('done')")
    assert "42" in job.sh.type_in("p size * 7\nc\n", "monarch", "torchrun", "train.py")


def test_a_batch_job_preloads_for_the_script_as_it_was_submitted(job):
    job.library("lib", "seen = os.environ['MODE']")
    script = """
        import os
        os.environ["MODE"] = "submitted"
        import lib, report, waiting
        report.finish(value=lib.seen)
        """
    job.sh.write(
        "waiting.py", "import os, time\nprint('waiting')\nwhile not os.path.exists(os.environ['GO']): time.sleep(0.01)"
    )
    go = job.sh.folder.parent / f"{job.sh.folder.name}-go"
    run = job.sh.start(*job.words(script, "-s", "local", "--batch", "--wait"), GO=go)
    run.expect("waiting")
    job.sh.write("train.py", script.replace("submitted", "edited"))
    go.touch()
    run.finish()
    assert job.results() == [{"value": "submitted"}] * 4
    assert job.imports("lib") == 1
