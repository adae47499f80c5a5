"""Clusters that differ from the plain one."""

import sys

import pytest
from shell import eventually

pytestmark = pytest.mark.slurm


def doctor(user, *words, **options):
    return {found["check"]: found for found in user.json("doctor", "-s", "slurm", "--json", *words, **options)}


def verdicts(findings, verdict):
    return {check for check, found in findings.items() if found["verdict"] == verdict}


def test_a_site_with_accounting_is_healthy_and_remembers_jobs(lab):
    user = lab.up(2, "--accounting", conf="MinJobAge=2")
    findings = doctor(user)
    assert verdicts(findings, "ok") == set(findings) >= {"accounting", "store", "mpi", "inbound", "versions", "gloo"}

    handle = user.monarch("create", "-cfg", "setup=exit 7")  # It ends before it can write to the store.
    eventually(lambda: not lab("run", "squeue", "-h", "-t", "all"), 150)
    info = user.json("info", handle)
    assert info["state"] == "FAILED"
    assert "exit status 7" in info["reason"]


def test_a_site_with_a_firewall_loopback_names_and_no_mpi_works_and_is_named(lab):
    user = lab.up(2)
    rules = "add table inet wall; add chain inet wall in { type filter hook input priority 0; }; "
    lab("run", "nft", rules + "add rule inet wall in ip saddr 10.77.0.8/29 tcp flags syn / syn,ack drop")
    for node in lab.nodes:
        hosts = lab.root / f"hosts-{node}"
        hosts.write_text(f"127.0.1.1 {node}\n" + (lab.state / "etc/hosts").read_text().replace(f" {node}\n", " self\n"))
        lab("on", node, "mount", "--bind", hosts, "/etc/hosts")
        # An interface that leads nowhere, as a container bridge does, and comes before the real one.
        decoy = "ip link add a0 index 1000 up type bridge; ip addr add 172.17.0.1/16 dev a0"
        lab("on", node, "sh", "-ec", decoy)
    findings = doctor(user, MPI4PY_LIBMPI="/no/such/libmpi.so")
    assert verdicts(findings, "note") == {"accounting", "mpi", "hostnames", "inbound"}
    assert verdicts(findings, "ok") >= {"outbound", "gloo"}

    lab("on", "node2", "nft", rules + "add rule inet wall in ip saddr 10.77.0.2 tcp dport != 20000-20009 drop")
    findings = doctor(user, status=1)
    assert verdicts(findings, "FAIL") == {"outbound"}
    assert "node2" in findings["outbound"]["detail"]
    assert "ports=" in findings["outbound"]["fix"]
    user.monarch("create", "--mesh", "m:2", "-cfg", "ports=20000-20009,interface=eth0")
    user.monarch("info", "--wait")
    assert user.monarch("exec", "--", "echo", "in") == "== node1, node2 (x2) ==\nin"


def test_ranks_come_from_slurm_where_mpi_is_missing_wrong_or_stuck(lab):
    user = lab.up(2)
    user.write("wrong/mpi4py/MPI.py", """
        class COMM_WORLD:
            rank, size = 0, 1

            def Allgather(mine, table):
                table[:] = mine
    """)  # fmt: skip
    user.write("stuck/mpi4py/MPI.py", "import time; time.sleep(1000)")
    for kind in ("wrong", "stuck"):
        user.write(f"{kind}/mpi4py/__init__.py", "")
    cases = [
        ("mpi=none", {}, "no MPI plugin"),
        ("mpi=pmi2", {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}, "did not start"),
        ("mpi=pmi2", {"PYTHONPATH": "wrong"}, "rank 0 of 1"),
        ("mpi=pmi2", {"PYTHONPATH": "stuck"}, "no answer"),
    ]
    handles = [user.monarch("create", "--mesh", "a:1:cpu=1,b:1:cpu=1", "-cfg", cfg, **env) for cfg, env, _ in cases]
    for handle, (_, _, why) in zip(handles, cases, strict=True):
        info = user.json("info", "--wait", handle)
        assert (info["ranks_from"], info["meshes"]["b"]["hostnames"]) == ("slurm", ["node2"])
        assert why in info["why_not_mpi"]
    assert user.monarch("exec", handles[-1], "--mesh", "b", "--", "hostname").endswith("\nnode2")


def test_daemons_write_their_addresses_only_when_mpi_fails_and_then_at_once(lab):
    user = lab.up(2)

    def start(**env):
        handle = user.monarch("create", "--mesh", "m:2", **env)
        info = user.json("info", "--wait", handle)
        [server] = lab.state.glob(f"home/*/.monarch/slurm/*/{info['name']}")
        files = sorted(path.stem for path in server.glob("run-0/rank-*"))
        log = (server / "logs/daemon-1.log").read_text()
        user.monarch("kill", handle)
        return info["ranks_from"], files, log

    assert start()[:2] == ("mpi", [])

    user.write("first/mpi4py/__init__.py", """
        import os, time
        if os.environ["SLURM_PROCID"] == "0":
            raise ImportError("not on this node")
        time.sleep(1000)
    """)  # fmt: skip
    source, files, log = start(PYTHONPATH="first")
    assert (source, files) == ("slurm", ["rank-0", "rank-1"])
    assert "no answer" not in log  # The server was ready while the second host's MPI still waited.
    lab.assert_clean()


def test_a_site_that_refuses_a_request_for_all_memory_gets_none(lab):
    user = lab.up(1)
    refuse = 'grep -qx -- "#SBATCH --mem=0" "$1" && { echo "sbatch: error: no --mem here" >&2; exit 1; }'
    user.write("bin/sbatch", f'#!/bin/sh\n{refuse}\nPATH=${{PATH#*:}} exec sbatch "$@"\n')
    strict = {"PATH": f"{user.folder}/bin:{user.env['PATH']}"}
    user.monarch("kill", user.monarch("create", "--sbatch=--hold", **strict))
    [script] = lab.state.glob("home/*/.monarch/slurm/*/*_submission.sh")
    assert "--exclusive" in script.read_text()
    assert "--mem" not in script.read_text()
    assert "no --mem here" in user.run("monarch", "create", "--sbatch=--mem=0", status=1, **strict).stderr

    edited = user.script("""
        from monarch_hpc.components import host_mesh
        from monarch_hpc.launch.scheduler import create_scheduler

        scheduler = create_scheduler("mine")
        info = scheduler.submit_dryrun(host_mesh(meshes=["m:1"]), {"sbatch": "--hold"})
        info.request.script = info.request.script.replace("--job-name=monarch", "--job-name=edited")
        print(scheduler.schedule(info))
    """)
    assert lab.field(user.run("python", edited, **strict).stdout.strip(), "Name") == "edited"


def test_a_job_that_ends_while_mpi_waits_for_a_host_leaves_no_memory_behind(lab):
    user = lab.up(2)
    # The second host's MPI never starts, and one daemon stands still before it has handlers for signals.
    user.write("late/sitecustomize.py", """
        import os, sys, time

        def wait(event, args):
            if event == "import" and args[0] == "mpi4py" and os.environ["SLURM_PROCID"] == "1":
                time.sleep(1000)
            if event == "import" and args[0] == os.environ.get("SLOW_IMPORT") and os.environ["SLURM_PROCID"] == "0":
                while not os.path.exists("go"):
                    time.sleep(0.05)

        sys.addaudithook(wait)
    """)  # fmt: skip

    def mapped():
        return lab("on", "node1", "sh", "-c", "grep -hs mpich_shm /proc/[0-9]*/maps; true")

    user.monarch("create", "--mesh", "m:2", PYTHONPATH="late")
    eventually(lambda: mapped().endswith("(deleted)"))  # So it goes even with a step that SLURM kills outright.
    user.run("scancel", "--me")
    lab.assert_clean()

    user.monarch("create", "--mesh", "m:2", PYTHONPATH="late", SLOW_IMPORT="monarch_hpc.launch.node.agent")
    eventually(mapped)
    user.run("scancel", "--me")
    eventually(lambda: "CANCELLED AT" in max(lab.state.glob("home/*/.monarch/slurm/*/*.log")).read_text())
    user.write("go", "")
    lab.assert_clean()


def test_a_failed_query_is_not_a_dead_job(lab):
    user = lab.up(1)
    handle = user.monarch("create", "--sbatch=--hold")
    for name in ("squeue", "scontrol"):
        user.write(f"bin/{name}", "#!/bin/sh\necho 'slurm_load_jobs error: Socket timed out' >&2; exit 1\n")
    broken = {"PATH": f"{user.folder}/bin:{user.env['PATH']}"}
    assert user.json("info", handle, **broken)["state"] == "PENDING"
    run = user.start("monarch", "run", "--server", handle, user.script("print(ask(job.connect().m, int))"), **broken)
    run.expect("Socket timed out")
    user.run("scontrol", "release", 1)
    assert "[0]" in run.finish()
    assert [row["state"] for row in user.json("list", "--json", **broken)] == ["RUNNING"]
    assert user.json("info", handle, SQUEUE_PARTITION="urgent", SLURM_TIME_FORMAT="relative")["state"] == "RUNNING"
    assert "Socket timed out" in doctor(user, status=1, **broken)["slurm"]["detail"]
    user.monarch("kill", **broken)
    lab.assert_clean()


def test_setup_wrapper_and_site_defaults_reach_the_procs(lab):
    user = lab.up(1)
    user.write("wrap", '#!/bin/sh\nWRAPPED=$1; export WRAPPED; shift; exec "$@"\n')
    config = """
        [monarch_slurm]
        partition = urgent
        time = 2h
        setup = export FIRST=1
            export SECOND="$FIRST, 2"
        sbatch = --nice=5
    """
    user.write(".torchxconfig", config)
    cfg = "time=90m,wrapper=./wrap 'in a box',log_dir=kept"
    handle = user.monarch("create", "-cfg", cfg, "--sbatch=--mem=3G", SBATCH_TIMELIMIT="1")
    script = user.script('ask(job.connect().m, lambda: print(os.environ["SECOND"], os.environ["WRAPPED"]))')
    assert "1, 2 in a box" in user.monarch("run", "--server", handle, script)
    fields = [lab.field(handle, name) for name in ("Partition", "TimeLimit", "Nice", "MinMemory")]
    assert fields == ["urgent", "1:30:00", "5", "3G"]
    assert [path.read_text() for path in user.folder.glob("kept/1/*/*/0.log")] == ["1, 2 in a box\n"]


def test_another_python_on_the_nodes_is_named_at_attach(lab):
    user = lab.up(1)
    # No second interpreter is sure to be installed, so this one claims to be the next.
    other = f"{sys.version_info.major}.{sys.version_info.minor + 1}"
    user.write("other/sitecustomize.py", f"""
        from monarch_hpc.runtime.base import system
        system.PYTHON_VERSION = "{other}"
    """)  # fmt: skip
    cfg = ["-cfg", "setup=export PYTHONPATH=$PWD/other"]
    error = user.run("monarch", "run", "-s", "slurm", *cfg, user.script("job.connect()"), status=1).stderr
    assert other in error
    assert f"{sys.version_info.major}.{sys.version_info.minor}" in error
    assert other in doctor(user, "--mesh", "m:1", *cfg, status=1)["versions"]["detail"]


def test_two_clusters_that_share_a_home_keep_their_jobs_apart(lab):
    user = lab.up(1)
    home = {"MONARCH_HOME": user.folder / "store"}

    def start(name):
        handle = user.monarch("create", "--name", name, **home)
        assert user.json("info", "--wait", handle, **home)["job_name"] == name
        return handle

    assert start("first") == "slurm:///1"
    for cluster, name in [("other", "second"), ("lab", "same id again")]:
        lab("down")
        lab("up", 1, SLURM_LAB_CONF=f"ClusterName={cluster}")
        assert start(name) == "slurm:///1"
        assert [row["name"] for row in user.json("list", "--all", "--json", **home)] == [name]
        assert user.monarch("exec", "--", "echo", "alive", **home).endswith("alive")
