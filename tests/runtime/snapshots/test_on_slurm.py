"""Batch jobs that wait in a real queue while their project changes."""

import re

import pytest

pytestmark = pytest.mark.slurm

TRAIN = """
    import subprocess
    here = Path(__file__).parent
    def step():
        import lib
        epoch = int((here / "state.yaml").read_text())
        (here / "state.yaml").write_text(str(epoch + 1))
        return lib.VERSION, (here / "config.json").read_text(), epoch
    hosts = job.connect().m
    steps = [ask(hosts.slice(hosts=index), step)[0] for index in range(len(hosts))]
    print("run", job.restart_count(), *(word for one in steps for word in one), flush=True)
    if "stay" in sys.argv and not job.restart_count():
        wait_for("never")
    if "stay" in sys.argv:
        subprocess.run(["sbatch", "--output=inner.out", "--wrap=python -c 'import lib; print(lib.VERSION)'"])
"""


def test_two_queued_jobs_and_a_requeue_keep_their_settings_and_share_their_state(lab):
    user = lab.up(2)
    user.write("state.yaml", "0").chmod(0o666)
    script, runs = user.script(TRAIN), []
    for version, words in (("a", ["--mesh", "m:2", script, "stay"]), ("b", ["--mesh", "m:1", script])):
        user.write("lib.py", f"VERSION = {version!r}")
        user.write("config.json", version)
        runs.append(user.start("monarch", "run", "-s", "slurm", "--batch", "--wait", "--sbatch=-H --requeue", *words))
        runs[-1].expect("JobHeldUser")
    user.write("lib.py", "VERSION = 'c'")
    user.run("scontrol", "release", 1)
    runs[0].expect("run 0 a a 0 a a 1")
    user.write("config.json", "c")
    user.run("scontrol", "requeuehold", 1)
    user.run("scontrol", "release", 2)
    assert "run 0 b b 2\n" in runs[1].finish()
    user.run("scontrol", "update", "JobId=1", "StartTime=now")
    user.run("scontrol", "release", 1)
    assert "run 1 a a 3 a a 4\n" in runs[0].finish()
    lab.assert_clean()
    assert (user.folder / "state.yaml").read_text() == "5"
    assert (user.folder / "inner.out").read_text() == "c\n"


def test_saved_scripts_of_this_version_and_of_0_1_0_run_what_they_were_made_from(lab):
    user = lab.up(1)
    user.write("project/lib.py", "VERSION = 'saved'")
    script = user.script("import lib; print('ran', lib.VERSION)", "project/train.py")
    text = user.monarch("run", "-s", "slurm", "--batch", "--dryrun", script)
    user.write("project/lib.py", "VERSION = 'edited'")
    user.write("copy/src/lib.py", "VERSION = 'copied'")
    user.script("import lib; print('ran', lib.VERSION)", "copy/train.py")
    old = re.sub("script --snapshot=.*", f"script --path={user.folder}/copy/src -- {user.folder}/copy/train.py", text)
    for number, (version, saved) in enumerate({"saved": text, "copied": old}.items(), 1):
        user.run("sbatch", user.write("job.sbatch", saved))
        assert f"ran {version}" in user.monarch("logs", "-f", number)
