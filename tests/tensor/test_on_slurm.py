"""The tensor engine across the nodes of a real cluster."""

import pytest
from shell import EXAMPLES
from tensors.tools import assert_follows_one_process

pytestmark = pytest.mark.slurm


def test_the_examples_match_one_process_across_nodes(lab):
    user = lab.up(2)
    for example in ("tensor_parallel.py", "pipeline.py"):
        output = user.monarch("run", "-s", "slurm", "--mesh", "trainers:2", EXAMPLES / example, "--steps", 5)
        assert all(f"{node}.gpu[0]" in output for node in lab.nodes)
        assert_follows_one_process(output, 5)
    lab.assert_clean()


def test_a_notebooks_server_outlives_its_kernel(lab):
    user = lab.up(2)
    reserve = "from monarch_hpc import notebook; print(notebook.reserve(2, time=10))"
    handle = user.run("python", "-c", reserve).stdout.strip()
    user.write(
        "kernel.py",
        """
        import sys
        import monarch_hpc as monarch
        from monarch_hpc import notebook

        old, mesh = notebook.mesh(sys.argv[1]), notebook.mesh(sys.argv[1], gpus_per_host=2)
        with mesh.activate():
            print(old.sizes, mesh.sizes, mesh.process_idx().reduce(()).item())
        try:
            with old.activate():
                monarch.inspect(None)
        except monarch.DeviceException as error:
            print(error)
        """,
    )
    output = user.run("python", "kernel.py", handle).stdout
    assert "{'host': 2, 'gpu': 8} {'host': 2, 'gpu': 2} 6" in output  # The lab's nodes claim 8 GPUs.
    assert "the notebook has asked for a new mesh" in output
    assert lab.field(handle, "State") == "RUNNING"
    user.monarch("kill", handle)
    lab.assert_clean()
