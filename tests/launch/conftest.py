import shutil
import sys
from pathlib import Path

import pytest
from shell import Shell


@pytest.fixture
def user(tmp_path):
    """A shell with a home of its own, on a machine with no SLURM."""
    shell = Shell(tmp_path, env={"HOME": str(tmp_path / "home")})
    shell.env.pop("TORCHXCONFIG", None)
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("bash", "sh", "env", "echo", "cat"):
        (tools / name).symlink_to(shutil.which(name))
    shell.env["PATH"] = f"{Path(sys.executable).parent}:{tools}"
    yield shell
    shell.close()
    if (tmp_path / "home/.monarch/local_cwd").exists():
        for row in shell.json("list", "--json"):
            shell.monarch("kill", row["server_handle"])
