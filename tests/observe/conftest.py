import json
import subprocess

import pytest
from shell import Shell


class User(Shell):
    def type_in(self, text, *words, status=0, **env):
        """Run a command with this on its input, and return all that it prints."""
        done = subprocess.run(
            self._command(words, env),
            cwd=self.folder,
            env=self.env,
            input=text,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=100,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def json_of(self, *words, **env):
        return json.loads(self.run(*words, **env).stdout)

    def touch(self, name):
        (self.folder / name).touch()


@pytest.fixture
def user(tmp_path):
    """A shell with a store of its own, on a machine whose SLURM does not matter."""
    home = tmp_path / "store"
    shell = User(tmp_path, env={"MONARCH_HOME": str(home), "MONARCH_DEBUG_SERVER_PORT": "0"})
    shell.keep_only(tmp_path / "tools", "env", "bash")
    for name in ("CONDA_PREFIX", "WORKSPACE_DIR", "PYTHONBREAKPOINT"):
        shell.env.pop(name, None)
    yield shell
    shell.close()
    for record in home.glob("local_cwd/*/*/server.json"):
        if json.loads(record.read_text())["attachable"] and not record.with_name("killed.json").exists():
            shell.monarch("kill", f"local_cwd:///{record.parent.name}")
