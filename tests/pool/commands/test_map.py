"""`monarch map`, as users type it."""

import json
import signal
import socket
import sys

import pytest
from pools import notes, table
from shell import alive, eventually

ODD = ["a b", 'it\'s "so"', "$(touch hit) `touch hit`; touch hit", "=1+1", "-n", "*", "{}", "@cmd", "é"]


def test_values_stay_text_in_the_command_and_in_the_table_of_tasks(user):
    user.write("in.txt", "\n".join(ODD))
    show = [sys.executable, "-S", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", "{}", "--in={}"]
    printed = user.monarch("map", "--inputs", "in.txt", "--keep-order", "--results", "out", "--", *show)
    assert list(map(json.loads, printed.splitlines())) == [[value, f"--in={value}"] for value in ODD]
    rows = table(user.folder / "out/tasks.csv")
    assert [row["input"] for row in rows] == ["'" * (value[0] in "=-@") + value for value in ODD]
    assert {(row["status"], row["exit_code"], row["host"]) for row in rows} == {("ok", "0", socket.gethostname())}
    assert not (user.folder / "hit").exists()


def test_failures_are_told_at_once_and_listed_and_only_they_run_again(user):
    user.write("runs.csv", "n,status\n1,0\n2,3\n3,0\n4,segv\n")
    body = 'echo "$1" >>ran; echo "out $1"; echo "err $1" >/dev/stderr; [ "$2" != segv ] || kill -11 $$; exit $2'
    user.write("work.sh", f"#!/bin/sh\n{body}\n")

    def run(status):
        (user.folder / "ran").unlink(missing_ok=True)
        words = [
            "map",
            "--table",
            "runs.csv",
            "--retries",
            "1",
            "--results",
            "out",
            "--",
            "./work.sh",
            "{n}",
            "{status}",
        ]
        return user.run("monarch", *words, status=status), sorted(n for (n,) in notes(user.folder / "ran"))

    done, ran = run(1)
    assert (sorted(done.stdout.splitlines()), ran) == (["out 1", "out 2", "out 3", "out 4"], list("122344"))
    assert done.stderr.count("task 2 (2 3) exited with status 3") == 3  # Retried, failed, and in the list.
    assert done.stderr.count("err 2") == 2
    assert "task 4 (4 segv) was killed by SIGSEGV" in done.stderr
    assert "4 tasks: 2 succeeded, 2 failed." in done.stderr
    done, ran = run(1)
    assert ran == list("2244")
    assert "2 succeeded (2 reused)" in done.stderr
    rows = [
        [row[key] for key in ("n", "input_status", "status", "exit_code")]
        for row in table(user.folder / "out/tasks.csv")
    ]
    assert rows == [
        ["1", "0", "ok", "0"],
        ["2", "3", "failed", "3"],
        ["3", "0", "ok", "0"],
        ["4", "segv", "failed", "139"],
    ]
    assert "==> task 1 (1 0), stderr <==\nerr 1\n" in (user.folder / "out/output.txt").read_text()
    user.write("work.sh", '#!/bin/sh\necho "$1" >>ran\n')
    assert run(0)[1] == list("1234")


def test_a_table_of_the_users_is_not_overwritten(user):
    user.write("tasks.csv", "n\n1\n")
    assert "would be overwritten" in user.refused("map", "--table", "tasks.csv", "--results", ".", "--", "echo", "{n}")
    assert table(user.folder / "tasks.csv") == [{"n": "1"}]


def test_a_scripts_own_modules_are_in_the_key_and_its_data_is_not(user):
    user.write("score.py", "import sys; from lib import scale; print(scale.BY, open(sys.argv[1]).read())")
    user.write("lib/scale.py", "BY = 1")
    user.write("1.txt", "old")
    words = "map", "--range", "1", "--results", "out", "--", "python", "-B", "score.py", "{}.txt"
    assert user.monarch(*words) == "1 old"
    user.write("1.txt", "new")
    assert user.monarch(*words) == ""
    assert user.monarch(words[0], "--rerun", *words[1:]) == "1 new"
    user.write("lib/scale.py", "BY = 22")
    assert user.monarch(*words) == "22 new"


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "python -m pk.tr {}"],
        ["sh", "-c", "cd pk; python tr.py {}"],
        ["python", "-c", "import pk.tr"],
        ["sh", "run.sh"],
    ],
)
def test_code_behind_a_shell_is_in_the_key(user, command):
    user.write("run.sh", "python pk/tr.py")
    for value in ("1", "22"):
        user.write("pk/tr.py", f"print({value})")
        assert user.monarch("map", "--range", 1, "--results", "out", "--", *command) == value


def test_results_of_a_script_that_is_edited_in_mid_run_are_not_kept(user):
    user.write("work.sh", old := 'echo old; [ "$1" != 2 ] || { echo "echo new" >next; /bin/mv next work.sh; }')
    words = "monarch", "map", "-j", 1, "--range", "1-3", "--keep-order", "--results", "out", "--", "sh", "work.sh"
    done = user.run(*words)
    assert done.stdout.split() == ["old", "old", "new"]
    assert "work.sh has changed during this run" in done.stderr
    user.write("work.sh", old)
    assert "(1 reused)" in user.run(*words).stderr


def test_output_does_not_wait_for_the_next_line_of_input(user):
    run = user.start(
        "sh", "-c", "(echo a; until [ -e go ]; do /bin/sleep 0.1; done) | monarch map --inputs - -- echo got"
    )
    run.expect("got a")
    user.touch("go")
    assert "1 succeeded" in run.finish()


def test_output_is_whole_and_tasks_do_not_eat_the_items(user):
    line = "cat; for n in 1 2 3; do echo {}; /bin/sleep 0.01; done; printf end"
    words = "monarch", "map", "--inputs", "-", "--cpus", "0.25", "--tag", "--", "sh", "-c", line
    *lines, last = user.type_in("".join(f"{n}\n" for n in range(12)), *words).splitlines()
    blocks = sorted(lines[start : start + 4] for start in range(0, len(lines), 4))
    assert blocks == sorted([*[f"[{n}] {n}"] * 3, f"[{n}] end"] for n in range(12))
    assert last == "monarch: 12 tasks: 12 succeeded, 0 failed."


def test_limits_end_a_command_with_its_children_and_keep_its_output(user):
    body = """
    import subprocess, sys, time
    print("begun", sys.argv[1], flush=True)
    held = b"x" * (int(sys.argv[1]) << 20)
    if sys.argv[1] != "100":
        child = subprocess.Popen(["/bin/sleep", "1000"], start_new_session=True)
        print(child.pid, file=open("pids", "a"), flush=True)
        time.sleep(1000)
    """
    user.write("work.py", body)
    words = [
        "map",
        "--range",
        "1,100,400",
        "--time",
        "4s",
        "--mem",
        "300M",
        "--cpus",
        "0.5",
        "--results",
        "out",
        "--",
        "python",
        "work.py",
    ]
    assert sorted(user.monarch(*words, status=1).splitlines()) == ["begun 1", "begun 100", "begun 400"]
    late, fine, large = table(user.folder / "out/tasks.csv")
    assert ("time limit of 4 s" in late["error"], "memory limit of 300 MiB" in large["error"]) == (True, True)
    assert 100 < float(fine["peak_mib"]) < 140
    assert float(late["seconds"]) >= 3.9
    eventually(lambda: not any(alive(int(pid)) for (pid,) in notes(user.folder / "pids")))


def test_a_background_child_does_not_hold_up_its_task_or_outlive_the_run(user):
    pid = user.monarch("map", "--range", "1", "--", "sh", "-c", "/bin/sleep 100{} & echo $!")
    eventually(lambda: not alive(int(pid)))


def test_the_run_stops_after_so_many_failures_or_at_ctrl_c(user):
    said = user.run(
        "monarch", "map", "--range", "1-9999", "--max-failures", 2, "--", "sh", "-c", "exit 1", status=1
    ).stderr
    assert "9999 tasks: 0 succeeded, 2 failed, 9997 did not end." in said
    line = "[ {} = 1 ] || { echo $$ >>pids; exec /bin/sleep 1000; }; echo first"
    run = user.start("monarch", "map", "-j", 1, "--range", "1-5", "--results", "out", "--", "sh", "-c", line)
    run.expect("first")
    eventually(lambda: notes(user.folder / "pids"))
    run.process.send_signal(signal.SIGINT)
    assert "1 succeeded, 0 failed, 4 did not end" in run.finish(130)
    assert not alive(int(notes(user.folder / "pids")[0][0]))
    assert len(table(user.folder / "out/tasks.csv")) == 1


def test_a_dry_run_prints_the_commands_and_a_batch_run_keeps_its_inputs(user):
    user.write("in.txt", "a b\nc\n")
    assert user.monarch("map", "--dryrun", "--inputs", "in.txt", "--", "touch", "{}") == "touch 'a b'\ntouch c"
    lines = user.monarch(
        "map", "--dryrun", "-s", "slurm", "-cfg", "time=5", "--inputs", "in.txt", "--", "echo"
    ).splitlines()
    assert "#SBATCH --time=00:05:00" in lines
    assert lines[-2:] == ["# echo 'a b'", "# echo c"]
    printed = user.type_in("x y\n", "monarch", "map", "--batch", "--wait", "--inputs", "-", "--", "echo", "<{}>")
    assert printed.splitlines()[1:] == ["<x y>", "monarch: 1 task: 1 succeeded, 0 failed."]


def test_commands_run_on_a_server_and_as_ranks(user):
    handle = user.monarch("create", "-s", "local_cwd", "-arg", "meshes=hosts:2")
    words = "--server", handle, "--range", "5", "--ranks", 2, "--", "sh", "-c", "echo {} $RANK $WORLD_SIZE $PMI_SIZE"
    assert user.monarch("map", *words) == "5 0 2 2\n5 1 2 2"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- echo", "Give --range, --inputs or --table"),
        ("--range 1-3", "Give the command"),
        ("--range 1 -- no-such-program", "Cannot run the program"),
        ("--inputs none.txt -- echo", "cannot read none.txt"),
        ("--range 1 --mem much -- echo", "--mem: 'much'"),
        ("--range 1 --max-hosts 2 -- echo", "Add -s slurm"),
        ("--range 1 --rerun -- echo", "goes with --results"),
        ("--range 1 -cfg partition=a -- echo", "is for SLURM"),
        ("--range 1-99 --gpus 64 -- echo", "needs 64 GPUs"),
    ],
)
def test_a_mistake_gets_one_line(user, words, message):
    assert message in user.refused("map", *words.split())
