"""The command line on a machine with no SLURM."""

import json
import os
import pty
import re
import runpy
import signal
import subprocess

import psutil
import pytest
from shell import EXAMPLES, REPO, alive, eventually
from training import assert_trained

from monarch_hpc import __version__
from monarch_hpc.cli import COMMANDS


def test_help_has_an_example_and_loads_nothing_heavy(user):
    assert "usage" in user.monarch(status=1)
    for name in COMMANDS:
        done = user.run("python", "-X", "importtime", "-m", "monarch_hpc", name, "--help")
        assert f"example:\n  monarch {name} " in done.stdout
        assert not re.search(r"\| +(torch|torchx|submitit|zmq)$", done.stderr, re.MULTILINE)


def test_the_version_and_the_reference_are_the_codes_own(user):
    assert user.monarch("--version") == f"monarch-hpc {__version__}"
    reference = runpy.run_path(str(REPO / "scripts/tools/command_reference.py"))
    assert reference["PAGE"].read_text() == reference["page"](), "Run scripts/tools/command_reference.py."


def test_bash_completes_commands_options_and_scripts(user):
    user.write("train.py", "")
    user.write("monarch.bash", user.monarch("completion", "bash"))
    tab = """
        source monarch.bash; COMP_WORDS=(monarch "$@"); COMP_CWORD=$#
        function=$(complete -p monarch); function=${function#*-F }; $function; echo "${COMPREPLY[@]}"
    """
    typed = {"doc": "doctor", "run --ba": "--batch", "create -s sl": "slurm", "run -s slurm tra": "train.py"}
    typed |= {"torchrun --npr": "--nproc-per-node", "torchrun --nnodes 2 tra": "train.py"}
    assert {words: user.run("bash", "-c", tab, "-", *words.split()).stdout.strip() for words in typed} == typed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --mesh trainers script.py", "NAME:HOSTS"),
        ("run --mesh a:0 script.py", "from 1 to"),
        ("run --mesh a:1,a:2 script.py", "Two meshes"),
        ("run --mesh a:9999 script.py", "at most 256"),
        ("run --mesh a:1:gpu.smal script.py", "gpu.small"),
        ("run --mesh a:1:cpu=2+disk=3 script.py", "cpu, gpu and mem"),
        ("run -s slurm -cfg partiton=gpu script.py", "Did you mean 'partition'"),
        ("run -s slurm -cfg time=soon script.py", "not a time"),
        ("run -s slurm -cfg time=10,notice=30 script.py", "30s"),
        ("run -s slurm -cfg python=/no/python script.py", "/no/python"),
        ("run -s slurm -cfg python=./bare script.py", "No module named 'monarch_hpc'"),
        ("run -s slurm -cfg nodes=2 script.py", "--mesh"),
        ("run --mesh a:1:cpu=2,gpu=1 script.py", "with +"),
        ("run -s slurm -cfg setup=if script.py", "not valid shell"),
        ("run -cfg partition=gpu script.py", "-s slurm"),
        ("run -s slurm script.py", "no sbatch"),
        ("run -s slurn script.py", "Unknown scheduler"),
        ("run -s slurm missing.py", "missing.py"),
        ("run -s slurm broken.py", "line 1"),
        ("run --server nobody script.py", "nobody does not exist"),
        ("run", "Give the script"),
        ("create -arg mesh=a:1", "Did you mean 'meshes'"),
        ("create -arg port=high", "int"),
        ("create --component no.py:f", "no.py"),
        ("info slurm:///../../x", "does not exist"),
        ("kill", "no live server"),
        ("lsit", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_message(user, words, cause):
    user.write("script.py", "")
    user.write("broken.py", "def (")
    user.write("bare", '#!/bin/sh\nexec python -IS "$@"\n')
    assert cause in user.refused(*words.split())


def flags(script):
    return [set(re.findall(r"^#SBATCH --(.*)", part, re.MULTILINE)) for part in script.split("#SBATCH hetjob")]


@pytest.mark.quick
def test_a_dry_run_asks_only_for_what_the_user_did(user):
    [whole] = flags(user.monarch("create", "--dryrun", "-arg", "meshes=a:2,b:3", "--spares", 1))
    assert {"nodes=6", "exclusive", "mem=0"} <= whole
    assert not [flag for flag in whole if re.match("time|cpus|gpus|partition", flag)]
    for words, env in [(["--sbatch=--mem="], {}), (["-cfg", "mem-per-cpu=1G"], {}), ([], {"SBATCH_MEM_PER_CPU": "1G"})]:
        assert "mem=0" not in flags(user.monarch("create", "--dryrun", "--sbatch=--exclusive", *words, **env))[0]

    meshes = "a:1:gpu.small,b:1:cpu=2,c:1:gpu.small"
    done = user.run(
        "monarch", "create", "--dryrun", "--mesh", meshes, "-cfg", "time=90m", "--sbatch=--mem=", "--sbatch=--qos=x"
    )
    first, second = flags(done.stdout)
    assert {"nodes=2", "cpus-per-task=8", "gpus-per-node=1", "time=01:30:00", "qos=x"} <= first
    assert {"nodes=1", "cpus-per-task=2", "qos=x"} <= second
    assert not [flag for flag in first | second if re.match("mem|exclusive", flag)]
    assert "only one node" in done.stderr

    user.write("mine.py", """
        from monarch_hpc.components import host_mesh

        def big(sizes: list[int], fast: bool = False):
            app = host_mesh(meshes=[f"m{size}:{size}" for size in sizes])
            for role in app.roles:
                role.resource.gpu = 4 if fast else 1
            return app
    """)  # fmt: skip
    [custom] = flags(user.monarch("create", "--dryrun", "--component", "mine.py:big", "-arg", "sizes=2,3,fast=True"))
    assert {"nodes=5", "gpus-per-node=4"} <= custom


def test_the_demo_trains_on_two_local_hosts(user):
    output = user.monarch("run", "--mesh", "trainers:2", EXAMPLES / "train_ddp.py", "--steps", 5, "--save", "w.pt")
    assert "2 hosts x 2 procs" in output
    assert_trained(5, user.folder / "w.pt")


@pytest.mark.quick
def test_plain_python_has_this_machine_under_every_name(user):
    script = user.script("""
        state = job.connect()
        job.on_ending(print, requeue=True)
        print(state.trainers.sizes, len(state["other"]), job.time_left(), job.restart_count(), "torchx" in sys.modules)
        ask(state.trainers, lambda: print("from a proc"))
    """)
    assert user.run("python", script).stdout == "{'hosts': 1} 1 None 0 False\nfrom a proc\n"
    assert user.monarch("logs", "--rank", 0).endswith("from a proc")


@pytest.mark.quick
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_run_leaves_no_process_however_it_ends(user, number):
    script = user.script("""
        import psutil
        state = job.connect()
        assert (len(state.a), len(state.b), hasattr(state, "c")) == (2, 1, False)
        families = ask(state.a, lambda: [os.getpid(), *(process.pid for process in psutil.Process().parents()[:2])])
        print("pids", os.getpid(), *sum(families, []), flush=True)
        wait_for("never")
    """)
    run = user.start("monarch", "run", "--mesh", "a:2,b:1", script)
    run.expect("pids")
    pids = [int(pid) for pid in run.output.partition("pids")[2].split()]
    run.process.send_signal(number)
    run.finish(-9 if number == signal.SIGKILL else 128 + number)
    eventually(lambda: not any(map(alive, pids)))
    eventually(lambda: user.json("list", "--json") == [])


def test_ctrl_c_at_a_terminal_reaches_the_script_once(user):
    script = user.script("""
        import signal
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        print("up", flush=True)
        input()
        ask(job.connect().m, int)
        sys.exit(40 + len(heard))
    """)
    keyboard, terminal = pty.openpty()
    command = ["/usr/bin/setsid", "--ctty", "--wait", "monarch", "run", script]
    with open(keyboard, "r+b", buffering=0) as keys, open(terminal) as tty:
        run = subprocess.Popen(command, cwd=user.folder, env=user.env, stdin=tty, stdout=tty, stderr=tty)
        assert keys.readline() == b"up\r\n"
        keys.write(b"\x03")
        assert keys.read(2) == b"^C"
        keys.write(b"\n")
        assert run.wait(60) == 41


def test_a_local_server_and_a_damaged_record_beside_it(user):
    handles = [
        user.monarch("create", "-s", "local_cwd", "-arg", "meshes=m:2", "-arg", "env=A=1,B=2", "--name", name)
        for name in "xyz"
    ]
    assert user.json("info", "--wait", "x")["meshes"]["m"]["hosts"] == 2
    assert "3 live servers" in user.run("monarch", "info", status=1).stderr
    done = user.run("monarch", "exec", "x", "--", "sh", "-c", "echo $A$B; exit 4", status=4)
    assert re.fullmatch(r"== \S+ \(x2\): exit status 4 ==\n12\n", done.stdout)
    assert "no mesh 'n'" in user.refused("exec", "x", "--mesh", "n", "--", "echo")

    user.monarch("kill", "y")
    user.monarch("kill", "z")
    records = [next(user.folder.glob(f"home/.monarch/local_cwd/*/{h.rpartition('/')[2]}/server.json")) for h in handles]
    records[1].write_text('{"format": 1, "na')
    records[2].write_text('{"format": 2}')
    listed = user.run("monarch", "list", "--all", "--json")
    assert [row["name"] for row in json.loads(listed.stdout)] == ["x"]
    assert f"{records[1]} is damaged" in listed.stderr
    assert f"{records[2]} has format 2" in listed.stderr
    assert os.stat(records[0].with_name("key")).st_mode & 0o777 == 0o600


def test_a_server_that_lost_daemons_fills_in_a_spare_and_takes_new_controllers(user):
    secret = os.urandom(8).hex()
    arguments = f"env=TOKEN={secret},port=0"  # Another test's server would take over a dead daemon's default port.
    handle = user.monarch("create", "-s", "local_cwd", "--mesh", "m:3", "--spares", 1, "-arg", arguments)
    script = user.script("""
        import psutil
        from monarch_hpc.config import configure

        configure(host_timeout="3s")
        state = job.connect()
        assert set(ask(state.m, lambda: os.environ["TOKEN"])) == {Path("secret").read_text()}
        print(json.dumps({name: ask(state[name], lambda: psutil.Process().parent().ppid()) for name in state}))
    """)
    user.write("secret", secret)
    daemons = user.json("run", "--server", handle, script)
    assert not any(secret in " ".join(psutil.Process(pid).cmdline()) for pid in daemons["m"])
    for pid in daemons["m"][:2]:
        os.kill(pid, signal.SIGKILL)
    done = user.run("monarch", "run", "--server", handle, script)
    assert json.loads(done.stdout) == {"m": [*daemons["spares"], daemons["m"][2]]}
    assert re.fullmatch(r"monarch: .* takes its place in m.\nmonarch: .* goes without it.\n", done.stderr)


@pytest.mark.quick
def test_servers_from_python(user):
    script = user.script("""
        import asyncio
        from monarch_hpc.tools import commands
        from monarch_hpc.tools.components import hyperactor
        from monarch_hpc.tools.config import Config

        async def main():
            config = Config("local_cwd", appdef=hyperactor.host_mesh(meshes=["m:2:cpu.small"]))
            first = await commands.get_or_create("mine", config)
            assert first.is_running and len(set(first.get_mesh_spec("m").server_addrs())) == 2
            assert (await commands.get_or_create("mine", config)).server_handle == first.server_handle
            procs = job.connect("mine").m.spawn_procs()
            await procs.initialized
            second = await commands.get_or_create("mine", config, force_restart=True)
            commands.bounce(second.server_handle)
            commands.stop(second.server_handle)
            commands.kill(second.server_handle)
            print(*[(await commands.server_ready(server.server_handle)).state for server in (first, second)])
            print(commands.info("local_cwd:///none"))

        asyncio.run(main())
    """)
    done = user.run("python", script)
    assert (done.stdout, done.stderr) == ("CANCELLED CANCELLED\nNone\n", "")


def test_process_jobs_are_cached_as_json_and_replaced_unless_in_use(user):
    script = user.script("""
        described = job.ProcessJob({"a": int(sys.argv[1])}, env={"A": "1"})
        assert ask(described.state().a, lambda: os.environ["A"]) == ["1"] * int(sys.argv[1])
        assert job.job_loads(described.dumps()).active and job.job_load().active
        print("up", flush=True)
        wait_for(sys.argv[2])
    """)

    def live():
        return [row["meshes"]["a"] for row in user.json("list", "--json")]

    user.run("python", script, 1, ".")
    user.run("python", script, 1, ".")
    assert len(user.json("list", "--all", "--json")) == 1
    holder = user.start("python", script, 2, "go")
    holder.expect("up")
    assert live() == [2]
    assert "in use" in user.run("python", script, 3, ".").stderr
    assert live() == [2, 3]
    user.write("go", "")
    holder.finish()
    assert json.loads((user.folder / ".monarch/job_state.pkl").read_text())["kind"] == "ProcessJob"
    user.monarch("kill")
    assert live() == [2]


def test_local_job_exec_command_and_a_kill_that_is_no_fault(user):
    script = user.script("""
        from monarch_hpc.actor import this_host
        state = job.LocalJob(["x"]).state()
        assert state.x.sizes == this_host().sizes and not hasattr(state, "y")
        described = job.ProcessJob({"a": 2})
        hosts = described.state(cached_path=None).a
        assert job.exec_command(hosts, ["sh", "-c", "echo $A; exit 2"], env={"A": "seen"}, rank=1).get() == 2
        assert job.exec_command(hosts, ["echo", "filed"], output_dir="out", per_host={"gpus": 2}).get() == 0
        ask(hosts, int)
        described.kill()
        assert not described.active
    """)
    done = user.run("python", script)
    assert (done.stdout.splitlines()[1:], done.stderr) == (["seen"], "")
    assert (user.folder / "out/rank_3/stdout.txt").read_text() == "filed\n"


@pytest.mark.quick
def test_a_local_batch_run_ends_with_its_script(user):
    script = user.script("print(len(job.connect().m)); sys.exit(5)")
    setup = ["-cfg", "setup=TOKEN=hush; cat /proc/$$/cmdline >>listed"]
    assert user.monarch("run", "--batch", "--wait", "--mesh", "m:2", *setup, script, status=5).endswith("\n2")
    assert "hush" not in (user.folder / "listed").read_text()


@pytest.mark.quick
def test_the_component_runs_under_torchx(user):
    component = f"{REPO}/monarch_hpc/components/__init__.py:host_mesh"
    torchx = user.start("torchx", "run", "-s", "local_cwd", component, "--meshes", "a:1:cpu.small,b:2:cpu.small")
    [row] = eventually(lambda: user.json("list", "--json") or torchx.process.poll())
    script = user.script("""
        state = job.connect(sys.argv[1])
        print(ask(state.a, int), ask(state.b, int))
        for name in state:
            state[name].shutdown().get()
    """)
    assert user.run("python", script, row["server_handle"]).stdout == "[0] [0, 0]\n"
    torchx.finish()


def test_doctor_checks_this_machine_and_names_a_missing_slurm(user):
    assert "all-reduce across 2 hosts" in user.monarch("doctor")
    assert re.match(r"FAIL +slurm.*sbatch.*\n +Fix: ", user.monarch("doctor", "-s", "slurm", status=1))
