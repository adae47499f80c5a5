"""Buffers between the nodes of a cluster."""

import json

import pytest

pytestmark = pytest.mark.slurm


def test_both_backends_cross_nodes_and_doctor_knows_of_adapters(lab):
    user = lab.up(2)
    script = user.script("""
        import signal
        from monarch_hpc import actor, config
        from monarch_hpc.rdma import RDMABuffer

        def offer():
            return RDMABuffer(memoryview(bytearray(b"a" * 3_000_000)))

        def change(buffer):
            buffer.write_from(memoryview(b"bb")).get()
            buffer.read_into(memoryview(seen := bytearray(buffer.size()))).get()
            return buffer.backend, seen[:3].decode(), seen.count(b"a")

        def lose(buffer):
            return str(buffer.read_into(memoryview(bytearray(buffer.size()))).exception()).partition(":")[0]

        actor.unhandled_fault_hook, hosts, found = lambda failure: None, job.connect().m, []
        for backend in ("tcp", "nixl"):
            config.configure(rdma_backend=backend, rdma_allow_tcp_fallback=backend == "tcp")
            probes = hosts.spawn_procs().spawn("probe", Probe)
            owner, other = probes.slice(hosts=0).run, probes.slice(hosts=1).run
            buffer = owner.call_one(offer).get()
            found.append(other.call_one(lambda buffer=buffer: change(buffer)).get())
            owner.call_one(lambda: os.kill(os.getpid(), signal.SIGKILL)).exception()
            found.append(other.call_one(lambda buffer=buffer: lose(buffer)).get())
        Path("found").write_text(json.dumps(found))
    """)
    user.monarch("run", "-s", "slurm", "--mesh", "m:2", script, UCX_TLS="tcp", UCX_NET_DEVICES="eth0")
    failed = "RdmaAction.submit failed"
    found = json.loads((user.folder / "found").read_text())
    assert found == [["tcp", "bba", 2_999_998], failed, ["nixl", "bba", 2_999_998], failed]

    port = "/sys/class/infiniband/mlx5_0/ports/1"
    lab("on", "node2", "sh", "-ec", f"mount -t tmpfs none /sys/class; mkdir -p {port}; echo 4: ACTIVE > {port}/state")
    (finding,) = [one for one in user.json("doctor", "-s", "slurm", "--json") if one["check"] == "rdma"]
    assert (finding["verdict"], "mlx5_0" in finding["detail"]) == ("note", True)
    assert "MONARCH_RDMA_BACKEND=nixl" in finding["fix"]
