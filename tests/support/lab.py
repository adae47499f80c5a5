"""A real SLURM cluster, which scripts/slurm-lab starts."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from shell import EXAMPLES, REPO, Shell, eventually

LAB = REPO / "scripts" / "slurm-lab"


class Lab:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="monarch-test-", dir="/var/tmp"))  # Nodes have their own /tmp.
        self.root.chmod(0o755)
        self.state = self.root / "lab"
        shared = [REPO / "monarch_hpc", REPO / "hydra_plugins", EXAMPLES, LAB.parent, sys.prefix, sys.base_prefix]
        self._env = {"SLURM_LAB_DIR": str(self.state), "SLURM_LAB_SHARE": ":".join(map(str, shared))}
        self._shells = []
        self.nodes = []

    def up(self, nodes, *flags, conf=""):
        """Start the cluster, and return user1's shell on its login node."""
        self("up", nodes, *flags, SLURM_LAB_CONF=conf)
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        return self.shell("user1")

    def shell(self, user):
        folder = self.root / f"work-{user}"
        folder.mkdir()
        folder.chmod(0o777)
        self._shells.append(Shell(folder, [LAB, "run", "-u", user], self._env))
        return self._shells[-1]

    def __call__(self, *words, **env):
        done = subprocess.run(
            [LAB, *map(str, words)],
            env={**os.environ, **self._env, **env},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    @property
    def version(self):
        """The SLURM that is running, as in (24, 11). SLURM_LAB_VERSION chooses it."""
        return tuple(map(int, self("run", "sinfo", "--version").split()[-1].split(".")[:2]))

    def jobs(self):
        return self("run", "squeue", "-h", "-o", "%i %T").splitlines()

    def field(self, handle, name):
        """Return what SLURM itself says of a job."""
        return self("run", "squeue", "-h", "-t", "all", "-j", handle.rpartition("/")[2], "-O", f"{name}:")

    def leftovers(self):
        """Return the users' processes and files on every node."""
        probe = "ps -u user1,user2 -o args=; find /tmp /dev/shm /run -uid +42000 ! -path '/tmp/torch*'"
        return {node: found for node in self.nodes if (found := self("on", node, "sh", "-c", probe))}

    def assert_clean(self):
        eventually(lambda: not self.jobs(), 60)
        assert not (found := self.leftovers()), found

    def down(self):
        for shell in self._shells:
            shell.close()
        for path in [*self.state.glob("home/*/.monarch/slurm/*/*.log"), *self.state.glob("home/**/daemon-*.log")]:
            print(f"--- {path}\n{path.read_text(errors='replace')[-3000:]}")  # pytest shows it if the test failed.
        self("down")
        shutil.rmtree(self.root)
