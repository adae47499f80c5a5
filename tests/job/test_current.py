"""`monarch apply`, `exec`, `context` and `kill` on the current job of a directory."""

import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc.job.executing import parse_dimensions

JOBS = """
from monarch.job import LocalJob, ProcessJob
first = ProcessJob({"trainers": 2, "graders": 1}, env={"WHICH": "first"})
second = ProcessJob({"trainers": 1}, env={"WHICH": "second"})
local = LocalJob()
"""
WHICH = ("exec", "sh", "-c", "echo $WHICH")


@pytest.fixture
def applied(user):
    user.write("jobs.py", JOBS)
    user.monarch("apply", "jobs.first")
    return user


def live(user):
    return [row["server_handle"] for row in user.json("list", "--json")]


@pytest.mark.quick
def test_a_job_is_reused_killed_twice_and_applied_again(applied):
    (handle,) = live(applied)
    assert handle in applied.monarch("apply")
    server = applied.monarch("create", "-s", "local_cwd")
    assert applied.monarch("exec", "--", "sh", "-c", "echo $WHICH") == "first"
    for _ in range(2):
        applied.monarch("kill")
    assert live(applied) == [server]
    applied.monarch("info", "--wait", server)
    assert applied.monarch("exec", "--", "echo", "server").endswith("==\nserver")
    assert applied.monarch("exec", "--kill", *WHICH[1:]) == "first"
    assert live(applied) == [server]


def test_targets(applied):
    def places(*options):
        command = "echo $MONARCH_RANK_hosts/$MONARCH_SIZE_hosts/$MONARCH_RANK_Gpu"
        return sorted(applied.monarch("exec", *options, "sh", "-c", command).splitlines())

    assert places("--all") == ["[graders 0] 0/1/", "[trainers 0] 0/2/", "[trainers 1] 1/2/"]
    assert places("--mesh", "graders") == ["0/1/"]
    assert places("--per-host", "Gpu=2") == ["//0", "//1"]
    daemon = ("python", "-c", "import os; print(os.environ['WORKSPACE_DIR'])")
    options = ([], ["--one"], ["--point", "hosts=0"], ["--point", " hosts = 1"])
    first, *others = [applied.monarch("exec", *words, *daemon) for words in options]
    assert [one == first for one in others] == [True, True, False]


def test_words_options_and_status(applied):
    assert applied.monarch("exec", "echo", "-e", "--", "$HOME;", "--all") == "-- $HOME; --all"
    applied.write("sub/show.py", "import os, sys; print(sys.argv[1:], os.environ.get('K'))")
    assert (
        applied.monarch("exec", "-e", "K=a=b", "--workdir", "sub", "-m", "show", "-v", "--", "x")
        == "['-v', '--', 'x'] a=b"
    )
    (applied.folder / "sub/show.py").chmod(0o644)
    assert applied.monarch("exec", "sub/show.py", "1") == "['1'] None"
    applied.monarch("run", applied.write("show.py", "print('ran')").name)  # The store now has a server of this name.
    (applied.folder / "show.py").chmod(0o644)
    assert applied.monarch("exec", "show.py", "--", "x") == "ran"
    (applied.folder / "saved.sh").write_bytes(b"\xef\xbb\xbfecho $1\r\nexit 3\r\n")
    assert applied.monarch("exec", "--script", "saved.sh", "word", status=3) == "word"
    assert applied.type_in("cat; echo piped >&2; exit 5", "monarch", "exec", "--script", "-", status=5) == "piped\n"
    assert "Cannot run nothing" in applied.run("monarch", "exec", "nothing", status=127).stderr


@pytest.mark.quick
def test_output_comes_as_it_is_written_and_byte_for_byte(applied):
    waits = applied.start("monarch", "exec", "python", applied.script("print(end='begun'); wait_for('go')"))
    waits.expect("begun")
    applied.touch("go")
    assert waits.finish() == "begun"
    data = random.Random(0).randbytes(3_000_000)
    done = subprocess.run(
        ["monarch", "exec", "cat"], cwd=applied.folder, env=applied.env, input=data, capture_output=True
    )
    assert (done.returncode, done.stderr, done.stdout == data) == (0, b"", True)


def test_each_context_has_its_own_job(applied):
    applied.monarch("context", "create", "other")
    assert applied.run("monarch", "context", "ls").stdout == "* default\n  other\n"
    applied.monarch("context", "use", "other")
    assert "monarch apply" in applied.refused("exec", "echo")
    applied.monarch("apply", "jobs.py:second")
    script = applied.script("print(len(job.load_current_job().state().trainers), len(job.job_load().state().trainers))")
    assert (applied.monarch(*WHICH), applied.run("python", script).stdout, len(live(applied))) == ("second", "1 1\n", 2)
    applied.monarch("kill", "default")
    assert (applied.monarch(*WHICH), len(live(applied))) == ("second", 1)
    applied.monarch("context", "rm", "other")
    assert (applied.monarch("context", "ls"), live(applied), applied.monarch(*WHICH)) == ("* default", [], "first")
    applied.monarch("apply", "jobs.local")
    assert (live(applied), applied.monarch(*WHICH)) == ([], "")


def test_mistakes(applied):
    causes = {
        "apply jobs": "MODULE.ATTR",
        "apply jobs.py": "MODULE.ATTR",
        "apply job.first": "no module job",
        "apply jobs.frist": "jobs.first or jobs.second",
        "context use ../up": "cannot name a context",
        "context rm other": "There are: default",
        "context use": "context use NAME",
        "exec": "Give the command",
        "exec --point hosts=2 echo": "out of range",
        "exec --point gpus=0 echo": "dimensions are",
        "exec --point 1 echo": "as in hosts=1",
        "exec --mesh nope echo": "It has: trainers, graders",
        "exec --per-host gpus=0 echo": "at least 1",
        "exec -e K echo": "NAME=VALUE",
        "exec --script missing.sh": "Cannot read",
    }
    assert {words: cause for words, cause in causes.items() if cause not in applied.refused(*words.split())} == {}
    assert applied.monarch(*WHICH) == "first"
    applied.monarch("kill")
    (applied.folder / ".monarch/applied.json").chmod(0o666)
    assert "another user" in applied.refused("exec", "echo")


@pytest.mark.quick
@given(st.dictionaries(st.from_regex(r"[a-zA-Z_]{1,6}", fullmatch=True), st.integers(0, 10**6)), st.data())
def test_dimensions_may_be_typed_in_several_ways(sizes, data):
    comma, equals = data.draw(st.sampled_from([",", ", ", " ", ";"])), data.draw(st.sampled_from(["=", " = ", ":"]))
    assert parse_dimensions("--point", [comma.join(f"{name}{equals}{size}" for name, size in sizes.items())]) == sizes
