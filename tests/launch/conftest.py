import pytest
from shell import Shell


@pytest.fixture
def user(tmp_path):
    """A shell with a home of its own, on a machine with no SLURM."""
    shell = Shell(tmp_path, env={"HOME": str(tmp_path / "home")})
    shell.env.pop("TORCHXCONFIG", None)
    shell.keep_only(tmp_path / "tools", "bash", "sh", "env", "echo", "cat")
    yield shell
    shell.close()
    if (tmp_path / "home/.monarch/local_cwd").exists():
        for row in shell.json("list", "--json"):
            shell.monarch("kill", row["server_handle"])
