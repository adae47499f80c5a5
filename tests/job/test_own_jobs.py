"""Jobs of a user's own class."""

import base64
import json
import os
import pickle

import pytest
from kit import notes
from shell import alive, eventually

pytestmark = pytest.mark.quick

OWN = """
import os, pathlib, subprocess, sys, threading
from monarch.actor import attach_to_workers
from monarch.job import JobState, JobTrait

LOOP = "import monarch.actor as a, sys; a.run_worker_loop_forever(address=sys.argv[1], ca='trust_all_connections')"

def note(*words):
    with open(os.environ["NOTES"], "a") as file:
        print(*words, file=file)

class Own(JobTrait):
    def __init__(self, queue):
        super().__init__()
        self.queue, self._handle, self.url = pathlib.Path(queue), None, f"ipc://@{os.urandom(8).hex()}"

    def _create(self, client_script):
        assert not self.active
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._handle = subprocess.Popen([sys.executable, "-c", LOOP, self.url], **quiet).pid
        note("create", self.queue, self._handle)
        if self.queue.name == "locked":
            self.lock = threading.Lock()

    def _state(self):
        return JobState({"workers": attach_to_workers(workers=[self.url], ca="trust_all_connections")})

    def can_run(self, spec):
        return spec.queue == self.queue

    def _kill(self):
        note("kill", self.queue, self._handle)
        if self.queue.name == "stubborn":
            raise ProcessLookupError("gone")
        os.kill(self._handle, 15)
"""
RUN = """
described = Own(sys.argv[1]).enable_telemetry()
state = described.state()
assert described.active and state.admin_url is state.dashboard_url is state.query_engine_client is None
ask(state.workers, int)
if sys.argv[2:]:
    described.kill()
    described.kill()
    assert not described.active
"""
CACHE = ".monarch/job_state.pkl"


@pytest.fixture
def hooks(user):
    """Return the hooks that have run. `script.py` runs a job of the class in `lib/own.py`."""
    path = user.folder / "notes"
    user.env["NOTES"] = str(path)
    user.write("lib/own.py", OWN)
    user.script("sys.path.append('lib'); from own import Own" + RUN)
    yield lambda: [line.rpartition(" ")[0] for line in notes(path)]
    for pid in filter(alive, {int(line.split()[-1]) for line in notes(path)}):
        os.kill(pid, 15)
        eventually(lambda: not alive(pid))  # noqa: B023


def test_a_job_is_reused_replaced_and_killed_with_no_fault(user, hooks):
    for words in ("a", "a", "b", "b kill", "b"):
        assert user.run("python", "script.py", *words.split()).stderr == ""
    assert hooks() == ["create a", "kill a", "create b", "kill b", "create b"]
    assert (user.folder / CACHE).stat().st_mode & 0o077 == 0
    assert user.monarch("exec", "echo", "there") == "there"
    user.monarch("kill")
    user.monarch("kill")
    assert hooks()[5:] == ["kill b"]


def test_a_class_of_the_script_is_found_again_by_that_script(user, hooks):
    script = user.script(OWN + RUN, "whole.py")
    user.run("python", script, "a")
    assert "from the script that defines it" in user.refused("kill")
    user.run("python", script, "a", "kill")
    assert hooks() == ["create a", "kill a"]
    assert user.run("python", "script.py", "b", "kill").stderr == ""


def test_jobs_of_different_classes_replace_each_other(user, hooks):
    user.run("python", "script.py", "a")
    user.run("python", user.script("job.ProcessJob({'a': 1}).state()", "ours.py"))
    user.run("python", "script.py", "a", "kill")
    assert (hooks(), user.json("list", "--json")) == (["create a", "kill a"] * 2, [])


def test_a_file_that_another_user_could_have_written_is_not_unpickled(user, hooks):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    user.run("python", "script.py", "a")
    for path in [user.folder / CACHE, *user.folder.glob(f"{CACHE}.d/*")]:
        content = json.loads(path.read_text())
        content["spec"]["pickle"] = base64.b64encode(pickle.dumps(Trap())).decode()
        path.write_text(json.dumps(content))
    assert "not signed with your key" in user.refused("kill")
    assert "not signed with your key" in user.run("python", "script.py", "a", "kill").stderr
    (user.folder / CACHE).write_bytes(pickle.dumps(Trap()))
    assert "damaged" in user.refused("exec", "echo")
    assert not (user.folder / "sprung").exists()


def test_a_job_that_cannot_be_saved_or_killed_blocks_no_run(user, hooks):
    assert "cannot be pickled" in user.run("python", "script.py", "locked", "kill").stderr
    user.run("python", "script.py", "stubborn")
    assert "may still run" in user.run("python", "script.py", "a", "kill").stderr
    assert hooks()[2:] == ["create stubborn", "kill stubborn", "create a", "kill a"]


def test_a_subclass_of_our_jobs_is_reused_and_its_hooks_run(user):
    script = user.script("""
        class Mine(job.ProcessJob):
            def _create(self, client_script):
                print("created")
                super()._create(client_script)
        Mine({"a": 1}).state()
    """)
    assert [user.run("python", script).stdout for _ in range(2)] == ["created\n", ""]


def test_what_is_out_of_scope_says_so():
    from monarch_hpc import job

    assert job.SlurmJob({"a": 1}, out_of_cluster=False, attach_to=None).dumps() == job.SlurmJob({"a": 1}).dumps()
    with pytest.raises(ValueError, match="no attach_to"):
        job.SlurmJob({"a": 1}, attach_to="tcp://node1:1")
    with pytest.raises(NotImplementedError, match="sync_workspace"):
        job.LocalJob().remote_mount("src")
