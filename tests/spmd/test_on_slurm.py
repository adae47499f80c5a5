"""Torch's rendezvous, MPI and NCCL's variables in a job, among other users."""

import json

import pytest
from shell import eventually

pytestmark = pytest.mark.slurm

# Torch's own client, and first more idle connections than the store lets wait.
VISITOR = """
    import datetime, signal, socket, sys
    from torch.distributed import DistError, TCPStore

    address = sys.argv[1], int(sys.argv[2])
    idle = [socket.create_connection(address) for _ in range(600)]
    try:
        TCPStore(*address, timeout=datetime.timedelta(seconds=1)).set("visitor", "here")
        print("admitted", flush=True)
    except DistError:
        print("refused", flush=True)
    signal.pause()
"""


def test_only_its_user_can_reach_the_store(lab):
    user, stranger = lab.up(2), lab.shell("user2")
    stranger.write("visit.py", VISITOR)
    user.write("train.py", """
        import torch, torch.distributed as dist
        for _ in range(2):
            dist.init_process_group("gloo")
            dist.all_reduce(value := torch.ones(()))
            assert value == 4
            dist.destroy_process_group()
    """)  # fmt: skip
    script = user.script("""
        from monarch_hpc.spmd import SPMDActor

        def has_visitor():
            from torch.distributed import TCPStore
            return TCPStore(*address).check(["visitor"])

        procs = job.connect().m.spawn_procs({"gpus": 2})
        ranks = procs.spawn("ranks", SPMDActor)
        address = ranks.slice(hosts=0, gpus=0).get_host_port.call_one().get()
        ranks.setup_env.call(*address).get()
        Path("address").write_text("%s %d" % address)
        print("up", flush=True)
        wait_for("go")
        ranks.main.call(*address, ["train.py"]).get()
        print("visitors:", procs.spawn("probe", Probe).run.call(has_visitor).get().values())
    """)
    run = user.start("monarch", "run", "-s", "slurm", "--mesh", "m:2", "-cfg", "ports=20000-20019", script)
    run.expect("up\n")
    address = (user.folder / "address").read_text().split()
    assert address[0] == "node1" and 20000 <= int(address[1]) < 20020
    visits = []
    for host in ("login", "node1", "node2"):
        stranger.prefix[1:] = ["on", host, "-u", "user2"]
        visits.append(stranger.start("python", "visit.py", *address))
    for visit in visits:
        visit.expect("refused\n")
    (user.folder / "go").touch()
    assert "visitors: [False, False, False, False]" in run.finish()


def test_mpi_spans_hosts_and_procs_see_the_job_but_no_task(lab):
    user = lab.up(2)
    script = user.script("""
        import subprocess
        from monarch_hpc.actor import this_host
        from monarch_hpc.spmd import setup_mpi

        def world():
            from mpi4py import MPI
            return MPI.COMM_WORLD.allgather(socket.gethostname())

        def variables():
            names = "SLURM_JOB_ID SLURM_PROCID SLURM_NTASKS SLURM_LOCALID SLURM_STEP_ID SLURM_STEP_NODELIST PMI_RANK"
            return [name for name in names.split() if name in os.environ]

        def commands():
            lines = ["srun -N2 -n2 hostname", "sbatch --parsable --hold --wrap true"]
            return [sorted(subprocess.check_output(line.split(), text=True, timeout=60).split()) for line in lines]

        hosts = job.connect().m
        setup_mpi(procs := hosts.spawn_procs({"gpus": 2}))
        print(json.dumps({
            "world": procs.spawn("probe", Probe).run.call(world).get().values()[3],
            "variables": ask(hosts, variables) + ask(this_host(), variables),
            "commands": ask(hosts.slice(hosts=1), commands)[0],
        }))
    """)
    output = user.run("salloc", "-N2", "srun", "-N1", "-n1", "--overlap", "--preserve-env", "python", script).stdout
    assert json.loads(output) == {
        "world": ["node1", "node1", "node2", "node2"],
        "variables": [["SLURM_JOB_ID"]] * 3,
        "commands": [["node1", "node2"], ["2"]],
    }


def test_nccl_keeps_its_own_choice_where_that_can_work(lab):
    user = lab.up(2)
    script = user.script("""
        from monarch_hpc.runtime.base.network import faster_interface
        from monarch_hpc.spmd import setup_torch_elastic_env

        def facts():
            return os.getenv("NCCL_SOCKET_IFNAME"), faster_interface(socket.gethostbyname(socket.gethostname()))

        setup_torch_elastic_env(procs := job.connect().m.spawn_procs())
        print(json.dumps(procs.spawn("probe", Probe).run.call(facts).get().values()))
    """)

    def add(node, name, ip):
        up = f"ip link set {name} up; ip link set end-{name} up; ip addr add {ip}/24 dev {name}"
        lab("on", node, "sh", "-ec", f"ip link add {name} type veth peer name end-{name}; {up}")

    def facts(*flags):
        return user.json("run", "-s", "slurm", "--mesh", "m:2", *flags, script)

    add("node1", "ib0", "10.78.0.1")
    assert facts() == [["=eth0", "ib0"], ["=eth0", None]]
    add("node2", "ib0", "10.78.0.2")
    assert facts() == [[None, "ib0"]] * 2
    assert facts("-cfg", "interface=eth0") == [["=eth0", "ib0"]] * 2


def test_a_stuck_mpi_under_pmix_spares_the_daemons(lab):
    user = lab.up(2)
    user.write("stuck/mpi4py/__init__.py", "")
    user.write("stuck/mpi4py/MPI.py", """
        import ctypes, time
        assert ctypes.CDLL("libpmix.so.2").PMIx_Init(ctypes.create_string_buffer(512), None, 0) == 0
        time.sleep(1000)
    """)  # fmt: skip
    handle = user.monarch("create", "--mesh", "m:2", "-cfg", "mpi=pmix", PYTHONPATH="stuck")
    assert "no answer" in user.json("info", "--wait", handle)["why_not_mpi"]
    assert user.monarch("exec", "--", "echo", "in").endswith("(x2) ==\nin")
    user.monarch("kill", handle)
    eventually(lambda: not lab.leftovers())
