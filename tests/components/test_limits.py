"""How large a server may be."""

import pytest

from monarch_hpc import job
from monarch_hpc.components import host_mesh
from monarch_hpc.errors import UsageError

pytestmark = pytest.mark.quick

MANY = {f"m{number}": 1 for number in range(1001)}
LARGE = {"a": 60_000, "b": 40_001}


def written(meshes):
    return [f"{name}:{hosts}" for name, hosts in meshes.items()]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "-s", "slurm", "--dryrun", "--mesh", ",".join(written(MANY)), "script.py"], "1000 meshes"),
        (["run", "-s", "slurm", "--dryrun", "--mesh", "a:100000", "--spares", 1, "script.py"], "100000 hosts"),
        (["create", "--dryrun", "--mesh", "a:60000", "-arg", "meshes=b:40001"], "100000 hosts"),
        (["create", "--dryrun", "--component", "grown.py:grown"], "100000 hosts"),
    ],
)
def test_commands_refuse_too_many_meshes_or_hosts(user, words, cause):
    user.write("script.py", "")
    user.write("grown.py", """
        from monarch_hpc.components import host_mesh

        def grown():
            app = host_mesh(meshes=["a:1", "b:1"])
            app.roles[0].num_replicas = 100_000
            return app
    """)  # fmt: skip
    assert f"at most {cause}" in user.refused(*words)


@pytest.mark.parametrize(("meshes", "cause"), [(MANY, "1000 meshes"), (LARGE, "100000 hosts")])
def test_jobs_and_the_component_refuse_them_too(meshes, cause):
    for start in (job.SlurmJob(meshes).apply, job.ProcessJob(meshes).apply, lambda: host_mesh(meshes=written(meshes))):
        with pytest.raises(UsageError, match=f"at most {cause}"):
            start()


def test_the_largest_server_can_be_described():
    roles = host_mesh(meshes=[f"m{number}:100" for number in range(1000)]).roles
    assert (len(roles), sum(role.num_replicas for role in roles)) == (1000, 100_000)
