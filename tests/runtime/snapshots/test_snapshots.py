"""A batch job reads the project as it was submitted, and writes to it as it is."""

import json
import os
import shutil
import signal
import site
import sysconfig
import zipfile
from pathlib import Path

import pytest
from shell import eventually


class Queued:
    """A local batch job whose setup lines hold it back, as a queue would."""

    def __init__(self, user, *words, monarch=("monarch",), **env):
        self._gate = user.folder / f"gate-{os.urandom(4).hex()}"
        setup = f"setup=until [ -e {self._gate} ]; do {shutil.which('sleep')} 0.1; done"
        self.run = user.start(*monarch, "run", "--batch", "--wait", "-cfg", setup, *words, **env)
        self.run.expect("local_cwd:///")

    def start(self):
        self._gate.touch()
        return self.run

    def answer(self):
        """Run the job, and return the JSON that it prints."""
        return json.loads(
            next(
                line
                for line in self.start().finish().splitlines()
                if line.startswith(("[", "{")) and "monarch:" not in line
            )
        )


def archives(user):
    return list(user.folder.glob("home/.monarch/code/*/files.zip"))


@pytest.mark.quick
def test_every_process_of_a_job_gets_what_was_submitted(user):
    project = user.folder / "project"
    user.write("project/lib/model.py", "def version(): return 'old'")
    user.write("project/settings.xyz", "old")
    user.write("project/labels.txt", "old")
    user.write("project/helper.py", """
        import inspect, os, lib.model
        HERE = os.path.dirname(__file__)
        def look():
            with open(f"{HERE}/settings.xyz") as one, open("project/labels.txt", "rb") as other:
                return lib.model.version(), inspect.getsource(lib.model)[-5:-2], one.read(), other.read().decode()
        if __name__ == "__main__":
            print(*look())
    """)  # fmt: skip
    script = user.script(
        """
        import multiprocessing, subprocess, helper
        def family():
            seen = [*helper.look(), *subprocess.getoutput("python project/helper.py 2>/dev/null").split()]
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    seen += pool.apply(helper.look)
            return seen
        if __name__ == "__main__":
            Path(__file__).with_name("result").write_text("here")
            paths = [__file__, sys.argv[0], helper.__file__]
            print(json.dumps([*paths, *helper.look(), *ask(job.connect().m, family)[0]]))
        """,
        "project/train.py",
    )
    queued = Queued(user, "--mesh", "m:1", script, HOME=user.folder.parent, MONARCH_HOME=user.folder / "home/.monarch")
    model = project / "lib/model.py"
    before = model.stat()
    model.write_text("def version(): return 'new'")
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))  # So `__pycache__` cannot tell the two apart.
    live = ["python", "-c", "import lib.model; print(lib.model.version())"]
    assert user.run(*live, PYTHONPATH=project, PYTHONDONTWRITEBYTECODE="").stdout == "new\n"
    for name in ("settings.xyz", "labels.txt", "helper.py", "train.py"):
        user.write(f"project/{name}", "raise SystemExit('new')")
    assert queued.answer() == [str(project / name) for name in ("train.py", "train.py", "helper.py")] + ["old"] * 20
    assert "monarch: project/labels.txt has changed since this job was submitted" in queued.run.output
    assert (project / "result").read_text() == "here"
    assert user.run(*live, PYTHONPATH=project).stdout == "new\n"


@pytest.mark.quick
def test_deleted_and_renamed_files_are_still_there_and_new_modules_are_not(user):
    project = user.folder / "project"
    for name in ("conf/a.yaml", "conf/db/b.yaml", "labels.txt", "gone/deep/tool.py", "plugins/one.py", "flat.py"):
        user.write(f"project/{name}", "'old'")
    user.write("common/linked.yaml", "'old'")
    user.write("project/.monarchignore", "live.py")
    (project / "conf/link.yaml").symlink_to("../../common/linked.yaml")
    (project / "current.yaml").symlink_to("conf/a.yaml")
    script = user.script(
        """
        import glob, pkgutil, shutil, flat, gone.deep.tool
        os.chdir(Path(__file__).parent)
        shutil.copytree("conf", "kept")
        found = sorted(map(str, Path("conf").rglob("*.yaml")))
        assert found == sorted(glob.glob("conf/**/*.yaml", recursive=True))
        names = [*found, "labels.txt", "current.yaml", "kept/db/b.yaml"]
        texts = {Path(name).resolve().read_text() for name in names if os.path.getsize(name) == 5 or sys.exit(name)}
        plugins = [module.name for module in pkgutil.iter_modules(["plugins"])]
        Path("conf/db/new.txt").write_text("written")
        os.remove("labels.txt")
        shutil.rmtree("gone")
        print(json.dumps([found, [*texts], plugins, flat.__doc__, os.path.exists("labels.txt"), os.path.isdir("gone")]))
        raise RuntimeError("the submitted line")
        """,
        "project/train.py",
    )
    queued = Queued(user, script)
    (project / "conf/a.yaml").rename(project / "conf/z.yaml")
    for name in ("conf/db", "gone"):
        shutil.rmtree(project / name)
    for name in ("labels.txt", "flat.py", "train.py", "current.yaml"):
        (project / name).unlink()
    (project / "current.yaml").symlink_to(user.write("project/other.yaml", "'other'"))
    for name in ("common/linked.yaml", "project/plugins/two.py", "project/plugins/live.py", "project/flat/__init__.py"):
        user.write(name, "'newer'")
    output = queued.start().finish(1)
    found = ["conf/a.yaml", "conf/db/b.yaml", "conf/link.yaml"]
    assert json.dumps([found, ["'old'"], ["live", "one"], "old", False, False]) in output
    assert 'in <module>\n    raise RuntimeError("the submitted line")\n' in output
    assert output.count('  File "') == 1
    assert (project / "conf/db/new.txt").read_text() == "written"


WRITER = """
    import ctypes, shutil, subprocess, tempfile
    os.chdir(Path(__file__).parent)
    def look():
        return {path.name: path.read_text().strip() for path in Path("files").iterdir()}
    if "write" in sys.argv:
        Path("files/made.yaml").write_text("old")
        held = [open(f"files/held.{suffix}", "a", buffering=1) for suffix in ("csv", "yaml")]
        print("waiting", flush=True)
        wait_for("submitted")
        for file in held:
            file.write("er\\n")
        tempfile.NamedTemporaryFile(dir="files").close()
        subprocess.run([sys.executable, "-c", "pass; open('files/edited.yaml')"])
        os.system("python -c 'pass; open(\\"files/edited.yaml\\")'")
        for name in ("open.yaml", "made.yaml", "draft"):
            Path("files", name).write_text("job")
        os.replace("files/draft", "files/replace.yaml")
        shutil.copy("files/open.yaml", "files/copy.yaml")
        os.truncate("files/truncate.yaml", 1)
        os.remove("files/remove.yaml")
        os.system("mkdir out; cp files/edited.yaml out; cat files/edited.yaml >out/edited.yaml")
        os.system("echo job > files/shell.yaml")
        subprocess.run(["sh", "save.sh"])
        libc = ctypes.CDLL(None)
        libc.write(libc.creat(b"files/native.txt", 0o644), b"job", 3)
        print("written", flush=True)
        wait_for("edited")
    print(json.dumps(look()), flush=True)
    if "write" in sys.argv:
        Path("pid").write_text(str(os.getpid()))
        wait_for("never")
"""


@pytest.mark.quick
def test_a_jobs_writes_reach_itself_and_a_queued_job_despite_kill_9_but_edits_do_not(user):
    project = user.folder / "project"
    rewritten = ["open.yaml", "replace.yaml", "copy.yaml", "shell.yaml", "script.yaml", "native.txt"]
    for name in [*rewritten, "truncate.yaml", "remove.yaml", "edited.yaml", "prompt.txt", "held.csv", "held.yaml"]:
        user.write(f"project/files/{name}", "old")
    user.keep_only(user.folder / "tools", "cp", "mkdir")
    user.write("project/save.sh", 'folder=files; echo job > "$folder/script.yaml"')
    script = user.script(WRITER, "project/train.py")
    first = Queued(user, script, "write").start()
    first.expect("waiting")
    second = Queued(user, script)
    (project / "submitted").touch()
    first.expect("written")
    for name in ("edited.yaml", "prompt.txt"):
        user.write(f"project/files/{name}", "user")
    (project / "edited").touch()
    os.kill(int(eventually(lambda: (project / "pid").exists() and (project / "pid").read_text())), signal.SIGKILL)
    expected = dict.fromkeys([*rewritten, "made.yaml"], "job")
    expected |= {"truncate.yaml": "o", "edited.yaml": "old", "prompt.txt": "old"}
    expected |= dict.fromkeys(["held.csv", "held.yaml"], "older")
    assert [json.loads(line) for line in first.finish(137).splitlines() if line[0] == "{"] == [expected]
    assert second.answer() == expected
    assert "files/native.txt changed while a job ran" in second.run.output

    third = Queued(user, script)  # What jobs wrote before it was submitted is settings like any other.
    for name in rewritten:
        user.write(f"project/files/{name}", "user")
    assert third.answer() == expected | {"edited.yaml": "user", "prompt.txt": "user"}


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("os.system('uname'); subprocess.run(['uname', '--a|b'])", "old"),
        ("os.system('name=exp; echo job > $name.json')", "job"),
        ("libc.write(libc.creat(b'exp.json', 0o644), b'job', 3)", "job"),
    ],
)
def test_text_of_any_name_is_kept_while_another_job_runs_unless_that_may_have_written_it(user, action, expected):
    edited = ["exp.json", "grid.xml", "sweep.csv", "NOTES"]
    for name in edited:
        user.write(f"project/{name}", "old")
    user.keep_only(user.folder / "tools", "uname")
    script = user.script(
        f"""
        import ctypes, subprocess
        os.chdir(Path(__file__).parent)
        if "first" in sys.argv:
            Path("made").write_text("old")
            print("waiting", flush=True)
            wait_for("edited")
            os.rename("made", "made.bak")
            Path("made").write_text("job")
            libc = ctypes.CDLL(None)
            {action}
        print(json.dumps([Path(name).read_text().strip() for name in ["made", *{edited}]]))
        """,
        "project/train.py",
    )
    first = Queued(user, "--mesh", "m:1", script, "first")
    first.start().expect("waiting")
    second = Queued(user, script)
    for name in edited:
        user.write(f"project/{name}", "user")
    user.write("project/edited", "")
    others = "old" if expected == "old" else "user"
    assert first.answer() == second.answer() == ["job", expected, others, others, others]


def test_what_a_plain_run_writes_is_no_edit(user):
    user.write("project/turn.txt", "1")
    script = user.script(
        "path = Path('project/turn.txt'); print([int(path.read_text())]); path.write_text('2')",
        "project/train.py",
    )
    queued = Queued(user, script)
    user.monarch("run", script)
    assert queued.answer() == [2]


def test_a_job_that_the_job_starts_gets_the_project_as_it_is(user):
    user.write("project/config.json", "old")
    user.script("print('inner', *ask(job.connect().m, Path('project/config.json').read_text))", "project/inner.py")
    script = user.script(
        """
        import subprocess
        for options in ([], ["--batch", "--wait"]):
            subprocess.run(["monarch", "run", "--mesh", "m:1", *options, "project/inner.py"], check=True)
        print("outer", Path("project/config.json").read_text())
        """,
        "project/outer.py",
    )
    queued = Queued(user, script)
    user.write("project/config.json", "new")
    lines = queued.start().finish().splitlines()
    assert [line for line in lines if line.startswith(("inner", "outer"))] == ["inner new"] * 2 + ["outer old"]


def test_an_editable_install_is_kept_and_the_environments_own_startup_still_runs(user, tmp_path):
    user.run("python", "-m", "venv", "--without-pip", "env")
    packages = sysconfig.get_path("purelib", vars={"base": str(tmp_path / "env")})
    ours = f"import site; list(map(site.addsitedir, {site.getsitepackages()}))"
    user.write(f"{packages}/installs.pth", f"{ours}\n{tmp_path}/src\n")
    user.write("site/sitecustomize.py", "import sys; sys.customized = True")
    user.write("src/lib.py", "def look(): return 'old'")
    user.write("src/json.py", "raise SystemExit('this must stay behind the standard library')")
    body = "import lib, near; print(json.dumps([sys.customized, near.__doc__, *ask(job.connect().m, lib.look)]))"
    # A folder that holds the home is not copied whole.
    env = {"HOME": tmp_path.parent, "MONARCH_HOME": tmp_path / "home/.monarch", "PYTHONPATH": tmp_path / "site"}
    script = user.script(body, ".scripts/s.py")
    user.write(".scripts/near.py", "'old'")
    queued = Queued(user, "--mesh", "m:1", script, monarch=["env/bin/python", "-m", "monarch_hpc"], **env)
    for name in ("src/lib.py", ".scripts/near.py"):
        user.write(name, "'new'")
    assert queued.answer() == [True, "old", "old"]


@pytest.mark.quick
def test_the_copy_is_one_private_file_with_no_data_results_or_binaries(user):
    project = user.folder / "project"
    kept = ["train.py", ".env", "data/prepare.py", "data/config.json", "conf/wandb/a/b/c/d/e.yaml", "notes/todo"]
    kept += ["../configs/db/a.yaml"]
    left = ["outputs/1/config.yaml", "wandb/run/code/x.py", "venv/pyvenv.cfg", "venv/x.py", ".git/HEAD", "a.pt"]
    left += [f"data/{number}.json" for number in range(201)] + ["live/stop.txt", "tuned.yaml"]
    for name in [*kept, *left, "../elsewhere/run3.json"]:
        user.write(f"project/{name}", "1")
    (project / "state").write_bytes(b"\x80\x02K\x01.")
    (project / "corpus.txt").write_text("x" * 2_000_000)
    (project / "loop").symlink_to(".")
    os.mkfifo(project / "pipe")
    user.write("project/.monarchignore", "# Read as the job runs\r\nlive/\r\ntuned.*\r\n")
    submit = ["run", "--batch", "--dryrun", "project/train.py", "--config", "elsewhere/run3.json"]
    user.monarch(*submit)
    [archive] = archives(user)
    assert list(archive.parent.iterdir()) == [archive]
    assert archive.stat().st_mode & 0o077 == 0
    with zipfile.ZipFile(archive) as content:
        names = {os.path.relpath(f"/{name}", project) for name in content.namelist()[:-1]}
    assert names == {*kept, ".monarchignore", "../elsewhere/run3.json"}

    for number in range(1100):
        user.write(f"project/samples/{number % 11}/{number}.txt", "1")
    assert "project/samples/" in user.run("monarch", *submit).stderr


def test_a_job_whose_copy_is_lost_fails_and_runs_nothing_else(user):
    queued = Queued(user, user.script("print('ran')", "project/train.py"))
    archives(user)[0].write_text("damaged")
    output = queued.start().finish(1)
    assert "Cannot read the submitted code" in output
    assert "ran\n" not in output


def test_a_job_reads_its_own_writes_when_the_store_takes_no_more(user):
    user.write("project/state.yaml", "1")
    body = "path = Path('project/state.yaml'); path.write_text('2'); print([int(path.read_text())])"
    queued = Queued(user, user.script(body, "project/train.py"))
    user.write("home/.monarch/code/journal-1", "")
    assert queued.answer() == [2]
    assert "the store failed" in queued.run.output


def test_old_copies_go_but_results_data_and_copies_in_use_stay(user):
    store = user.folder / "home/.monarch"
    user.write("project/lib.py", "")
    data = user.write("project/data/input.txt", "linked")
    script = user.script("Path(__file__).with_name('lib.py').write_text('')", "project/script.py")
    create = ["create", "-s", "local_cwd", "--workspace", "project"]

    user.refused(*create, "-cfg", "python=/no/python")
    user.refused("run", "--batch", "-cfg", "python=/no/python", script)
    assert list(store.glob("*/*/lib.py")) == archives(user) == []
    user.monarch("run", "--batch", "--wait", script)
    [note] = store.glob("code/*.json")
    # A copy as version 0.1.0 made it, into which its job has written.
    copied = user.write(f"{store}/code/old/project/lib.py", "")
    result = user.write(f"{store}/code/old/project/result", "kept")
    (link := copied.with_name("data")).symlink_to(data.parent)
    files = {f"project/{path.name}": path.lstat().st_mtime_ns for path in (copied, link)}
    note.with_name("old.json").write_text(json.dumps({**json.loads(note.read_text()), "files": files}))
    user.monarch("kill", user.monarch(*create))
    user.monarch(*create)
    earlier, records = set((store / "workspaces").iterdir()), list(store.glob("code/journal-1/*/*"))
    for path in [*store.glob("code/*"), *earlier, *records]:
        os.utime(path, (0, 0))
    user.monarch("run", "--batch", "--dryrun", script)
    user.monarch(*create)
    user.monarch("run", "--batch", "--wait", user.script("", script))
    assert len(list(store.glob("workspaces/*/**/lib.py"))) == len(archives(user)) == 2
    assert sum(path.is_dir() for path in earlier) == 1
    assert not note.with_suffix("").exists()
    assert records and not any(map(Path.exists, records))
    assert list(result.parent.iterdir()) == [result]
    assert data.read_text() == "linked"
