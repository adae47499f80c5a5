"""Servers on a real cluster: starting, finding, sharing and ending them."""

import json
import os
import re
import signal

import pytest
from shell import REPO, eventually

pytestmark = pytest.mark.slurm


def create(user, *words, **env):
    handle = user.monarch("create", "-s", "slurm", *words, **env)
    assert re.fullmatch(r"slurm:///\d+", handle)
    return handle, user.json("info", "--wait", handle)


def test_a_server_is_described_used_and_killed_without_a_trace(lab):
    user = lab.up(3)
    name = 'it\'s "$(touch pwned)" `touch pwned` #1 \\ |\r\n#SBATCH --hold'
    handle, info = create(user, "-arg", "meshes=trainers:2,actors:1", "--name", name, "-cfg", "time=1h30m")
    assert (info["state"], info["ranks_from"], info["job_name"]) == ("RUNNING", "mpi", name)
    assert [mesh["hostnames"] for mesh in info["meshes"].values()] == [["node1", "node2"], ["node3"]]
    assert lab.field(handle, "Name") == name.replace("\r\n", "  ")
    assert not (user.folder / "pwned").exists()
    assert user.json("info", name) == user.json("info", "1") == user.json("info") == info
    [row] = user.json("list", "--json")
    assert row["meshes"] == {"trainers": 2, "actors": 1}
    assert 5000 < row["time_left"] <= 5400

    assert user.monarch("exec", "--", "echo", "same") == "== node1, node2, node3 (x3) ==\nsame"
    assert user.monarch("exec", handle, "--mesh", "actors", "--", "hostname") == "== node3 ==\nnode3"

    script = user.script("""
        ask(job.connect().trainers, lambda: print("hello from", socket.gethostname(), flush=True), gpus=2)
        print("up", flush=True)
        wait_for("never")
    """)
    user.start("monarch", "run", "--server", handle, script).expect("up")
    assert lab.leftovers()
    user.monarch("kill", handle)
    assert (lab.jobs(), lab.leftovers()) == ([], {})
    assert user.json("info", handle)["state"] == "CANCELLED"
    assert user.json("list", "--json") == []
    assert user.monarch("logs", handle, "--mesh", "trainers", "--rank", 3).endswith("hello from node2")


def test_a_new_controller_takes_over_after_kill_9_stop_and_bounce(lab):
    user = lab.up(2)
    handle, _ = create(user, "--mesh", "trainers:2")
    script = user.script("""
        print("pids", *ask(job.connect().trainers, os.getpid), flush=True)
        wait_for("never")
    """)

    def procs_left(pids):
        return [
            node for node, pid in zip(lab.nodes, pids, strict=True) if pid in lab("on", node, "ls", "/proc").split()
        ]

    for ending in ("kill -9", "stop", "bounce", "kill"):
        controller = user.start("monarch", "run", "--server", handle, script)
        controller.expect("pids")
        pids = re.search(r"pids (\d+) (\d+)", controller.output).groups()
        assert procs_left(pids) == lab.nodes
        if ending == "kill -9":
            controller.process.kill()
        else:
            user.monarch(ending, handle)
        eventually(lambda pids=pids: not procs_left(pids))
    lab.assert_clean()


def test_two_users_share_a_node_and_strangers_get_nothing_in(lab):
    first = lab.up(1)
    users = [first, lab.shell("user2")]
    handles = [create(user, "--mesh", "m:1:cpu=2")[0] for user in users]
    first.write("address.py", """
        import sys
        from monarch_hpc.tools.commands import info
        print(*info(sys.argv[1]).get_mesh_spec("m").server_addrs())
    """)  # fmt: skip
    addresses = [
        user.run("python", first.folder / "address.py", h).stdout.strip()
        for user, h in zip(users, handles, strict=True)
    ]
    assert addresses[0] == "tcp!10.77.0.11:26600" != addresses[1]

    stranger = users[1]
    assert "does not exist" in stranger.refused("kill", handles[0])
    assert "Permission denied" in stranger.run("ls", lab.state / "home/user1/.monarch", status=2).stderr
    stranger.write("knock.py", """
        import contextlib, os, pickle, socket, zmq

        class Payload:
            def __reduce__(self):
                return os.mkdir, (os.path.abspath("unpickled"),)

        for data in (pickle.dumps(Payload()), os.urandom(100_000), b"GET / HTTP/1.1\\r\\n\\r\\n"):
            with socket.create_connection(("node1", 26600)) as plain, contextlib.suppress(ConnectionError):
                plain.send(data)
        for wrong_key in (False, True):
            client = zmq.Context.instance().socket(zmq.DEALER)
            if wrong_key:
                client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
                client.curve_serverkey = zmq.curve_keypair()[0]
            client.connect("tcp://node1:26600")
            with contextlib.suppress(zmq.Again):  # It has been turned away already.
                client.send(pickle.dumps(Payload()), zmq.DONTWAIT)
            client.close(linger=500)
        zmq.Context.instance().term()

        # The real client, with this user's own key.
        from monarch_hpc.actor import SupervisionError, attach_to_workers
        from monarch_hpc.config import configure

        configure(mesh_attach_config_timeout="2s", host_spawn_ready_timeout="2s")
        hosts = attach_to_workers(workers=["tcp://node1:26600"], ca="trust_all_connections")
        try:
            hosts.spawn_procs(bootstrap=lambda mark=Payload(): None).initialized.get()
        except SupervisionError as error:
            print(error)
    """)  # fmt: skip
    assert "its key" in stranger.run("python", "knock.py").stdout
    for user, handle, name in zip(users, handles, ("user1", "user2"), strict=True):
        assert user.monarch("exec", handle, "--", "whoami") == f"== node1 ==\n{name}"
    assert not (stranger.folder / "unpickled").exists()

    first.monarch("kill")
    assert stranger.monarch("exec", "--", "whoami").endswith("user2")


def test_mistakes_get_one_message_and_leave_no_job(lab):
    user = lab.up(1)
    script = user.script("job.connect()")
    assert "invalid partition" in user.refused("run", "-s", "slurm", "-cfg", "partition=nope", script)
    assert "invalid partition" in user.refused("run", "-s", "slurm", "--batch", "-cfg", "partition=nope", script)
    assert "refused" in user.refused("create", "--mesh", "m:1:gpu=99")
    assert "--no-such-flag" in user.refused("create", "--sbatch=--no-such-flag")
    assert "does not exist" in user.refused("info", "slurm:///999")
    assert "does not exist" in user.refused("run", "--server", "999", script)
    assert lab.jobs() == user.json("list", "--json") == []
    assert not list((lab.state / "home/user1/.monarch/code").iterdir())

    other = user.run("sbatch", "--parsable", "--wrap", "sleep 100").stdout.strip()
    assert "does not exist" in user.refused("kill", other)
    user.run("scancel", other)

    for cfg, env, cause in [
        ("setup=module load nothing", {}, "module: command not found"),
        ("interface=ib9", {}, "no interface 'ib9'"),
        ("time=5", {"MONARCH_HOME": f"/tmp/{lab.root.name}"}, "cannot see that folder"),
    ]:
        error = user.run("monarch", "run", "-s", "slurm", "-cfg", cfg, script, status=1, **env).stderr
        assert cause in error and "Traceback" not in error
    for host in ("login", "node1"):  # SLURM 23.02 and later make the folder of a log.
        lab("on", host, "rm", "-rf", f"/tmp/{lab.root.name}")
    lab.assert_clean()


def test_meshes_of_two_host_types_are_one_job_and_call_each_other(lab):
    user = lab.up(4)
    user.run("sbatch", "-w", "node1", "--gpus=3", "--wrap", "sleep 300")
    eventually(lambda: lab.jobs() == ["1 RUNNING"])
    script = user.script("""
        from monarch_hpc.spmd import setup_torch_elastic_env

        def facts():
            names = ["CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "SLURM_CPUS_ON_NODE"]
            return [socket.gethostname(), *map(os.environ.get, names)]

        state = job.connect()
        procs = state.trainers.spawn_procs(per_host={"gpus": state.trainers.gpus_per_host})
        setup_torch_elastic_env(procs)
        trainers = procs.spawn("trainers", Probe)
        print(json.dumps({
            "trainers": ask(state.actors.slice(hosts=0), lambda: trainers.run.call(facts).get().values())[0],
            "actors": ask(state["actors"], facts),
            "gpus": [state.trainers.gpus_per_host, state.actors.gpus_per_host],
            "cpus": state.actors.cpus_per_host,
            "threads": ask(state.actors, lambda: os.environ["OMP_NUM_THREADS"]),
        }))
    """)
    seen = user.json("run", "-s", "slurm", "--mesh", "trainers:2:cpu=4+gpu=2+mem=8G,actors:2:cpu.small", script)
    assert seen["trainers"] == [
        ["node1", "3,4", "0", "4"],
        ["node1", "3,4", "1", "4"],
        ["node2", "0,1", "0", "4"],
        ["node2", "0,1", "1", "4"],
    ]
    assert [facts[1:] for facts in seen["actors"]] == [[None, None, "1"]] * 2
    assert (seen["gpus"], seen["cpus"]) == ([2, 0], 1)
    assert seen["threads"] == ["1"] * 2
    eventually(lambda: lab.jobs() == ["1 RUNNING"])


@pytest.mark.parametrize("queued", [True, False], ids=["queued", "running"])
def test_run_releases_its_job_however_it_ends(lab, queued):
    user = lab.up(1)
    script = user.script("""
        ask(job.connect().anything, os.getpid)
        print("up", flush=True)
        wait_for("never")
    """)
    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        run = user.start("monarch", "run", "-s", "slurm", *["--sbatch=--hold"] * queued, script)
        run.expect("JobHeldUser" if queued else "up")
        os.killpg(run.process.pid, number)
        assert "Traceback" not in run.finish(status) or (number, queued) == (signal.SIGINT, False)
        lab.assert_clean()


def test_twenty_concurrent_commands_leave_a_whole_store(lab):
    user = lab.up(2)
    command = 'handle=$(monarch create --mesh m:1:cpu=1) && { (($0 % 4 == 0)) || monarch kill "$handle"; }'
    for run in [user.start("bash", "-c", command, number) for number in range(20)]:
        assert run.finish() == ""
    listed = user.run("monarch", "list", "--all", "--json")
    assert listed.stderr == ""
    states = {row["server_handle"]: row["state"] for row in json.loads(listed.stdout)}
    assert set(states) == {f"slurm:///{number}" for number in range(1, 21)}
    live = {handle for handle, state in states.items() if state != "CANCELLED"}
    assert len(live) == 5
    eventually(lambda: {f"slurm:///{line.split()[0]}" for line in lab.jobs()} == live)


def test_fifty_waiters_back_off(lab):
    user = lab.up(1)
    handle = user.monarch("create", "--sbatch=--hold")
    user.write("bin/squeue", '#!/bin/sh\ndate +%s >>queries\nexec /usr/bin/squeue "$@"\n')
    script = user.script("""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(50) as pool:
            waits = [pool.submit(job.connect, sys.argv[1], timeout=20) for _ in range(50)]
        assert all("JobHeldUser" in str(wait.exception()) for wait in waits)
    """)
    user.run("python", script, handle, PATH=f"{user.folder}/bin:{user.env['PATH']}")
    assert 50 <= len((user.folder / "queries").read_text().split()) <= 50 * 7


def test_an_edited_script_is_submitted_many_times_and_known_while_queued(lab):
    user = lab.up(2)
    text = user.monarch("create", "--mesh", "m:1:cpu=1", "--name", "by-hand", "--dryrun")
    user.write("job.sbatch", text.replace("--nodes=1\n", "--nodes=2  # one more\n"))
    held = user.run("sbatch", "--parsable", "--hold", "job.sbatch").stdout.strip()
    info = user.json("info", "by-hand")
    assert (info["state"], info["reason"], list(info["meshes"])) == ("PENDING", "JobHeldUser", ["m"])
    second = user.run("sbatch", "--parsable", "job.sbatch").stdout.strip()
    assert user.json("info", "--wait", second)["meshes"]["m"]["hostnames"] == lab.nodes
    assert "2 live servers" in user.run("monarch", "kill", "by-hand", status=1).stderr
    keys = [path.read_text().strip() for path in lab.state.glob("home/user1/.monarch/slurm/lab/*/key")]
    assert keys and not any(key in text + str(lab.leftovers()) for key in keys)
    user.monarch("kill", held)
    assert lab.jobs() == [f"{second} RUNNING"]


def test_scripts_use_the_nodes_that_are_already_held(lab):
    user = lab.up(3)
    script = user.script("""
        state = job.connect()
        facts = lambda hosts: [ask(hosts, socket.gethostname), hosts.gpus_per_host]
        print(json.dumps({name: facts(state[name]) for name in sys.argv[1:]}))
    """)
    user.write("session.sh", f"""
        python {script} any
        monarch run --mesh a:1 --spares 1 -cfg 'setup=TOKEN=hush; cat /proc/$$/cmdline >listed' {script} a spares
        monarch run --mesh a:4 {script} 2>&1
        squeue -h -s -o %i | grep -v -e batch -e extern || echo no steps
    """)  # fmt: skip
    plain, dealt, too_many, steps = user.run("salloc", "-N3", "--exclusive", "bash", "session.sh").stdout.splitlines()
    assert json.loads(plain) == {"any": [lab.nodes, 8]}
    assert json.loads(dealt) == {"a": [["node1"], 8], "spares": [["node2"], 8]}
    assert "need 4 nodes" in too_many
    assert steps == "no steps"
    assert "hush" not in (user.folder / "listed").read_text()

    flags = ["-N2", "--ntasks-per-node=4", "--gpus-per-task=1", "--cpus-per-task=2", "--mem=5G"]
    inner = "monarch create --mesh inner:3:cpu=1 >/dev/null && monarch info --wait >info.json"
    user.run("sbatch", *flags, "-o", "out", "-e", "errors", "--wrap", f"monarch run {script} any && {inner}")
    eventually(lambda: lab.field("2", "State") == "COMPLETED")
    assert json.loads((user.folder / "out").read_text().splitlines()[0]) == {"any": [["node1", "node2"], 4]}
    leaked = "echo $SLURM_CPUS_ON_NODE $SLURM_JOB_NUM_NODES ${SLURM_MEM_PER_NODE-none} ${CUDA_VISIBLE_DEVICES-none}"
    assert user.monarch("exec", "--", "sh", "-c", leaked).endswith("(x3) ==\n1 3 none none")


@pytest.mark.parametrize("third_node", ["unused", "dead"])
def test_a_server_on_held_nodes_is_killed_though_scancel_misses_a_node(lab, third_node):
    user = lab.up(3)
    script = user.script('job.connect(); Path("up").touch(); wait_for("killed")')
    user.write("session.sh", f"""
        monarch run --mesh a:{2 if third_node == "unused" else 3} {script} &
        until [ -e go ]; do sleep 0.1; done
        monarch kill
        echo "status $?, $(cat ~/.monarch/slurm/*/*/logs/daemon-*.log | grep -c stopped) stopped"
        touch killed
        wait
    """)  # fmt: skip
    session = user.start("salloc", "--no-kill", "-N3", "bash", "session.sh")
    eventually((user.folder / "up").exists)
    if third_node == "dead":
        lab("fail", "node3")
    (user.folder / "go").touch()
    assert "status 0, 2 stopped" in session.finish()


def test_every_host_sees_its_gpus_however_the_job_asked_for_them(lab):
    user = lab.up(2)
    script = user.script('print(*ask(job.connect().m, lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))))')
    for flags, seen in [
        ("--gpus=16", "8 8"),
        ("--gpus=4 --exclusive", "8 8"),
        ("--gpus=10", "2 2"),
        ("--gres=gpu:3", "3 3"),
        ("--gpus-per-node=4 --ntasks-per-gpu=1 --gpu-bind=single:1", "4 4"),
    ]:
        done = user.run("salloc", "-N2", *flags.split(), "python", script)
        assert done.stdout.strip() == seen, flags
        assert ("2 to 8 GPUs, so each host uses 2" in done.stderr) == ("idle" in done.stderr) == (seen == "2 2")


def test_a_working_directory_that_the_nodes_lack_is_named(lab):
    user = lab.up(1)
    script, private = user.folder / user.script("ask(job.connect().m, int)"), f"/tmp/{lab.root.name}"
    user.write("from-tmp", f'#!/bin/sh\nmkdir {private}; cd {private}; "$@"; status=$?; rmdir {private}; exit $status')
    done = user.run("./from-tmp", "monarch", "run", "-s", "slurm", script)
    assert f"cannot enter {private}" in done.stdout + done.stderr
    done = user.run("./from-tmp", "monarch", "run", "-s", "slurm", "--batch", "--wait", script, status=1)
    assert f"cannot see the working directory {private}" in done.stderr


def test_the_sample_sbatch_file_trains(lab):
    user = lab.up(2)
    (user.folder / "examples").symlink_to(REPO / "examples")
    user.run("sbatch", "-o", "out", REPO / "scripts/train.sbatch", "--steps", 1, "--procs", 1, OMP_NUM_THREADS=1)
    eventually(lambda: not lab.jobs(), 200)
    assert "2 hosts x 1 procs" in (user.folder / "out").read_text()
    assert lab.field("1", "State") == "COMPLETED"


def test_slurm_job_is_reused_replaced_and_run_in_batch(lab):
    user = lab.up(3)
    script = user.script("""
        described = job.SlurmJob({"a": int(sys.argv[1])}, slurm_args=["--time 20"], gpus_per_node=2, log_dir="logs")
        described.add_mesh("b", 1)
        state = described.state()
        job_ids = ask(state.a, lambda: os.environ["SLURM_JOB_ID"])
        print(*job_ids, *ask(state.b, socket.gethostname), state.b.gpus_per_host)
    """)
    assert user.run("python", script, 1).stdout == user.run("python", script, 1).stdout == "1 node2 2\n"
    assert lab.field("1", "TimeLimit") == "20:00"
    assert (user.folder / "logs/slurm_1.out").exists()
    assert user.run("python", script, 2).stdout == "2 2 node3 2\n"
    assert lab.jobs() == ["2 RUNNING"]
    user.monarch("kill")

    queued = user.start("python", user.script('job.SlurmJob({"a": 1}, slurm_args=["--hold"]).state()'))
    queued.expect("JobHeldUser")
    queued.process.send_signal(signal.SIGINT)
    queued.finish(-signal.SIGINT)
    assert lab.jobs() == []

    user.script('print(ask(job.SlurmJob({"a": 2}).state().a, socket.gethostname))', "client.py")
    script = user.script("""
        for options in ({"partition": "nope"}, {"slurm_args": ["-H"], "job_start_timeout": 2}):
            try:
                job.SlurmJob({"a": 1}, **options).state(cached_path=None)
            except RuntimeError as error:
                print(error)
        job.SlurmJob({"a": 2}).apply(client_script="client.py")
    """)
    refused, late = user.run("python", script).stdout.splitlines()
    assert "invalid partition" in refused
    assert "JobHeldUser" in late
    lab.assert_clean()
    [output] = user.folder.glob("slurm_*.out")
    assert output.read_text() == "['node1', 'node2']\n"


def test_our_scheduler_runs_under_torchx_and_shutdown_ends_the_job(lab):
    user = lab.up(2)
    script = user.script("""
        from torchx.runner import Runner
        from monarch_hpc.components import host_mesh
        from monarch_hpc.launch.scheduler import create_scheduler

        app = host_mesh(meshes=["a:1:cpu.small", "b:1:cpu.small"], env={"WHO": "all"})
        app.roles[1].env["WHO"] = "b's $own"
        with Runner("monarch", {"slurm": create_scheduler}) as runner:
            handle = runner.run(app, "slurm", {"time": "5"})
            state = job.connect(handle)
            seen = [ask(state[name], lambda: os.environ["WHO"]) for name in state]
            print(runner.status(handle).state, len(runner.list("slurm")), *seen)
            for name in state:
                state[name].shutdown().get()
            print(runner.wait(handle, wait_interval=0.2).state)
    """)
    assert user.run("python", script).stdout.splitlines() == ["RUNNING 1 ['all'] [\"b's $own\"]", "SUCCEEDED"]
    lab.assert_clean()
    assert lab.field("1", "State") == "COMPLETED"
