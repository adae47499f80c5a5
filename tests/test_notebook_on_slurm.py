"""A notebook's server on a real cluster."""

import pytest

pytestmark = pytest.mark.slurm


def test_a_notebook_mesh_comes_back_on_its_server_after_a_restart(lab):
    user = lab.up(2)
    handle = user.run("python", "-c", "from monarch_hpc import notebook; print(notebook.reserve(2, time=10))").stdout
    script = user.script("""
        import torch
        from monarch_hpc import fetch_shard, notebook
        for gpus in sys.argv[2:]:
            mesh = notebook.mesh(sys.argv[1], gpus_per_host=int(gpus))
            with mesh.activate():
                total = fetch_shard(torch.ones(1).reduce(("host", "gpu")))
            print(mesh.sizes, total.result().tolist())
    """)
    one, two = "{'host': 2, 'gpu': 1} [2.0]\n", "{'host': 2, 'gpu': 2} [4.0]\n"
    assert user.run("python", script, handle.strip(), 2, 1).stdout == two + one
    assert user.run("python", script, handle.strip(), 1).stdout == one
