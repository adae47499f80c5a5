"""Paths and names with characters that mean something to sbatch, submitit or a shell."""

import shlex

import pytest

pytestmark = pytest.mark.slurm

ODD = ["lr=1 --x #2 \"a' $HOME;*é", "50%j%a%%x%", "a\\=b %j\\", "two\nlines"]


def made(user, name):
    (folder := user.folder / name).mkdir()
    folder.chmod(0o777)
    return folder


def test_a_jobs_log_folder_and_name_may_hold_anything(lab):
    user = lab.up(1)
    script = user.script("""
        described = job.SlurmJob({"m": 1}, log_dir=sys.argv[1], job_name=sys.argv[1])
        described.apply("inner.py")
        print(json.loads(described.dumps())["handle"])
    """)
    user.script("print('out', ask(job.connect().m, int)); print('err', file=sys.stderr)", "inner.py")
    for name in ODD:
        folder, handle = made(user, name), user.run("python", script, name).stdout.strip()
        assert "out [0]" in user.monarch("logs", "-f", handle)
        assert "out [0]\nerr\n" in (folder / f"slurm_{handle.rpartition('/')[2]}.out").read_text()


def test_so_may_the_store_and_the_working_directory(lab):
    user = lab.up(1)
    for name in ODD:
        folder = made(user, name)
        script = user.script("print(ask(job.connect().m, os.getcwd) == [sys.argv[1]])", f"{name}/s.py")
        run = ["monarch", "run", "-s", "slurm", "--batch", "--wait", user.folder / script, folder]
        assert user.run("env", "-C", folder, *run, MONARCH_HOME=folder / "store").stdout.endswith("\nTrue\n")
        assert len(list(folder.glob("store/slurm/*/*_submission.sh"))) == 1


def test_so_may_the_flags_for_files(lab):
    user = lab.up(1)
    script = user.script("print(os.getcwd() == sys.argv[1]); print('err', file=sys.stderr)")
    for name in ODD[:3]:
        folder = made(user, name)
        errors = f"{folder}".replace("%", "%%") + "/%j.err"
        flags = "--sbatch=" + shlex.join([f"--chdir={folder}", "--output=%j.out", f"--error={errors}"])
        output = user.monarch("run", "-s", "slurm", "--batch", "--wait", flags, script, folder)
        job_id = output.split()[0].rpartition("/")[2]
        assert output.endswith("\nTrue")
        assert (folder / f"{job_id}.out").read_text() == "True\n"
        assert "err\n" in (folder / f"{job_id}.err").read_text()
