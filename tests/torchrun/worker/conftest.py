import json

import pytest
from shell import REPO


class Job:
    """Runs `train.py`, whose libraries are small files that note each import in `imports`."""

    # With this, a script reports values and fails in all attempts but the last.
    HELPER = """
import json, os, sys, time
def finish(**values):
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    with open(f"result-{attempt}-{rank}.new", "w") as file:
        json.dump(values, file)
    os.rename(file.name, file.name[:-4])
    while not all(os.path.exists(f"result-{attempt}-{one}") for one in range(int(os.environ["WORLD_SIZE"]))):
        time.sleep(0.01)
    sys.exit(attempt < os.environ["TORCHELASTIC_MAX_RESTARTS"])
"""

    def __init__(self, sh):
        self.sh = sh
        sh.env.update(PYTHONPATH=f"{sh.folder}/site-packages:{REPO}", MONARCH_HOME=str(sh.folder / "home"))
        sh.env.pop("OMP_NUM_THREADS", None)
        sh.write("report.py", self.HELPER)

    def library(self, name, text=""):
        note = (
            f"import os, sys\nwith open({str(self.sh.folder / 'imports')!r}, 'a') as _log: print(__name__, file=_log)\n"
        )
        self.sh.write(f"site-packages/{name}.py", note + text)

    def imports(self, name):
        return (self.sh.folder / "imports").read_text().split().count(name)

    def words(self, script, *flags, restarts=1):
        self.sh.write("train.py", script)
        return ["monarch", "torchrun", "--nproc-per-node", 2, "--max-restarts", restarts, *flags, "train.py"]

    def run(self, script, *flags, restarts=1, **options):
        self.done = self.sh.run(*self.words(script, *flags, restarts=restarts), **options)
        return self.results()

    def results(self):
        """Return the reports by attempt and then by rank."""
        return [json.loads(path.read_text()) for path in sorted(self.sh.folder.glob("result-?-?"))]

    def preloaded(self):
        return max(self.sh.folder.rglob("preloaded.txt")).read_text()


@pytest.fixture
def job(sh):
    return Job(sh)
