"""Where a run goes: on this machine, on the tasks of an srun, on held or new nodes, or on a server."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import socket
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from monarch_hpc.components.jobspec import CWD_LAST, JobSpec
from monarch_hpc.components.meshes import DEFAULT_MESH, SPARES, MeshRequest
from monarch_hpc.errors import UsageError
from monarch_hpc.extension import system
from monarch_hpc.launch import processes, slurm
from monarch_hpc.launch import run as launching
from monarch_hpc.launch.servers import direct, own_step, snapshot, tasks
from monarch_hpc.launch.store import SERVER_VARIABLE, SLURM, End, Server, status
from monarch_hpc.torchrun import checks
from monarch_hpc.torchrun.options import RunOptions

# What a batch job's Python runs. Users save that line with --dryrun, so it is the public command.
PYTHON_ARGS = ("-c", f"{CWD_LAST}; import monarch_hpc.__main__", "torchrun")
is_first = tasks.is_first


def for_new_nodes(options: RunOptions, spec: JobSpec) -> JobSpec:
    """Ask SLURM for a range as such, so that the job starts as soon as its least is free."""
    least, most = options.nodes or (1, 1)
    if options.node_rank and most > 1:
        raise UsageError("Drop --node-rank, and run this command once. It starts all the nodes.")
    flags = [f"--nodes={least}-{most}"] if least < most and not spec.spares else []
    flags += ["--requeue"] * options.requeue  # It may be preempted before its controller has started.
    if spec.scheduler == SLURM and flags:
        spec = replace(spec, options={**spec.options, "sbatch": " ".join([*flags, spec.options.get("sbatch", "")])})
    return replace(spec, meshes=[MeshRequest(DEFAULT_MESH, most)])


def _is_on_a_node() -> bool:
    return "SLURMD_NODENAME" in os.environ or (bool(direct.held_nodes()) and "SLURM_JOB_NUM_NODES" not in os.environ)


def _is_here(options: RunOptions, spec: JobSpec, held: int) -> bool:
    """Say whether the ranks are this process's own, as torchrun's would be."""
    if spec.scheduler or set(spec.options) - {"notice"} or spec.spares or (held and not _is_on_a_node()):
        return False
    if options.nodes:
        return options.nodes[1] == 1 or (options.nodes[0] == 1 and slurm.step_tasks() == 1)
    return slurm.step_tasks() == 1 or (held <= 1 and not slurm.step_tasks())


def _meets_elsewhere(options: RunOptions) -> bool:
    return bool(options.endpoint) and not re.match(r"localhost|127\.|\[?::1\b", options.endpoint)


def _refuse_own_rendezvous(options: RunOptions) -> None:
    """Each of several launchers would run all the ranks."""
    if options.nodes and options.nodes[1] > 1 and (options.node_rank is not None or _meets_elsewhere(options)):
        flag = "--rdzv-endpoint" if options.node_rank is None else "--node-rank"
        raise UsageError(
            f"With {flag}, torchrun is started once on each machine, but there is no SLURM job here. "
            "Run this once, with -s slurm or inside sbatch, or run it under srun."
        )


def _on_held_nodes(options: RunOptions, spec: JobSpec, held: int) -> JobSpec:
    least, most = options.nodes or (1, held)
    if least + spec.spares > held:
        raise UsageError(
            f"The run needs {least + spec.spares} nodes, but job {os.environ['SLURM_JOB_ID']} holds {held}. "
            "Lower --nnodes or --spares, or add -s slurm to submit a new job."
        )
    if slurm.step_tasks() > 1 and int(os.environ["SLURM_STEP_NUM_NODES"]) < held:
        raise UsageError("srun has started several tasks on a node. Give it --ntasks-per-node=1, or drop srun.")
    is_one_of_many = slurm.step_tasks() == 1 and (options.node_rank is not None or _meets_elsewhere(options))
    if most > 1 and (is_one_of_many or (options.node_rank and not slurm.step_tasks())):
        raise UsageError(
            "Run this command once, with no srun, or as all the tasks of one srun. It needs no --node-rank."
        )
    return replace(spec, meshes=[MeshRequest(DEFAULT_MESH, min(most, held - spec.spares))])


def run(options: RunOptions, spec: JobSpec, handle: str | None) -> int:
    """Be the run's controller, or one of its hosts, and return its status."""
    # A shell starts `command &` with these ignored. As with torchrun, they still end the run.
    for number, usual in (signal.SIGINT, signal.default_int_handler), (signal.SIGQUIT, signal.SIG_DFL):
        if number in options.signals_to_handle and signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, usual)
    if handle is None and not system.is_under_proc() and not slurm.step_tasks() and not spec.scheduler:
        handle = os.environ.get(SERVER_VARIABLE)
    held = 0 if handle or spec.scheduler else sum(direct.held_nodes())
    is_here = not handle and _is_here(options, spec, held)
    if held and not is_here and slurm.step_tasks() > 1 and options.nodes == (1, 1) and not spec.spares:
        raise UsageError("Under srun, each task is a run of its own on the node that it has. Drop -cfg and --sbatch.")
    if held and not is_here and 1 < slurm.step_tasks() == int(os.environ["SLURM_STEP_NUM_NODES"]):
        return _run_as_task(options, spec)
    anchor = checks.check_program(options.program, spec)
    if options.requeue and (spec.scheduler == SLURM or (handle and handle != os.environ.get(SERVER_VARIABLE))):
        raise UsageError("--requeue starts a batch job again. Add --batch, or run this inside sbatch.")
    if not (handle or held or spec.scheduler == SLURM):
        _refuse_own_rendezvous(options)
    with contextlib.ExitStack() as stack:
        if "MONARCH_SNAPSHOT" not in os.environ:
            stack.enter_context(snapshot.beside_batch_jobs(anchor))
        if handle:
            return _control(options, handle)
        if is_here:
            return own_step.call(partial(_control_here, options, spec))
        spec = _on_held_nodes(options, spec, held) if held else for_new_nodes(options, spec)
        current = launching.start_owned(launching.with_scheduler(spec, needs_own_job=False), stack)
        control = partial(_control, options, current.server.handle)
        return _recorded(current.server, own_step.call(control) if held else control())


def _recorded(server: Server | None, code: int) -> int:
    if server:
        server.last_run().end(End.of_script(code))
    return code


def _control_here(options: RunOptions, spec: JobSpec) -> int:
    from monarch_hpc.extension.allocation import local_hosts
    from monarch_hpc.launch.client import connect
    from monarch_hpc.torchrun.messages import Launcher

    launcher, server = Launcher.here(options, with_env=True), connect.register_here(spec.name)
    hosts = [local_hosts()]  # Its daemon starts during the imports that follow.
    from monarch_hpc.torchrun.supervisor import supervise

    return _recorded(server, supervise(launcher, hosts, 1, 1, server, spec.notice))


def _control(options: RunOptions, handle: str, is_last: bool = False) -> int:
    """Drive a server's hosts. With `is_last`, shut them down afterwards."""
    from monarch_hpc.extension import futures, process
    from monarch_hpc.launch.client import connect
    from monarch_hpc.torchrun.messages import Launcher
    from monarch_hpc.torchrun.supervisor import supervise

    process.start()  # This controller's own daemon starts during the wait.
    current = status.wait_until_ready(status.find(handle))
    state, server = connect.attach(current, all_must_answer=False), current.server
    hosts = [state[name].slice(hosts=index) for name in state for index in range(len(state[name]))]
    try:
        living = len(hosts) - (len(state[SPARES]) if SPARES in state else 0)
        # A server that has started for this run may have lost nodes already, which is no mistake of the user's.
        planned = sum(mesh.hosts for mesh in current.record.layout() if mesh.name != SPARES)
        count = planned - options.spares * is_last if current.record.leased else living
        least, most = options.nodes or (count, count)
        if not 0 < least <= max(count, 0 if is_last else len(hosts)):
            raise UsageError(f"The run needs {max(least, 1)} nodes, but has only {count}. Lower --nnodes or --spares.")
        launcher = Launcher.here(options, with_env=False)
        code = supervise(launcher, hosts, least, max(min(most, count), least), server, None)
        if is_last:
            _recorded(server, code)
            with contextlib.suppress(RuntimeError, TimeoutError):
                futures.wait(state[DEFAULT_MESH].shutdown(), 15)
                processes.wait_for(lambda: server.run(0).names() >= {f"left-{rank}" for rank in range(len(hosts))}, 1)
        return code
    finally:
        connect.release(server)


@contextlib.contextmanager
def _offered(options: RunOptions) -> Iterator[dict[str, str]]:
    """Yield the variable through which this node's agent finds this task."""
    from monarch_hpc.torchrun.messages import TASK_VARIABLE, Launcher

    with open(system.memory_file("launcher"), "wb") as file:
        pickle.dump(Launcher.here(options, with_env=True), file)
        file.flush()
        yield {TASK_VARIABLE: f"/proc/{os.getpid()}/fd/{file.fileno()}"}


def _run_as_task(options: RunOptions, spec: JobSpec) -> int:
    step = tasks.StepServer(spec)
    try:
        checks.check_program(options.program, spec)
        with _offered(options) as variables:
            if not tasks.is_first():
                return step.follow(variables)
            with step.led(variables) as server:
                return _control(options, server.handle, is_last=True)
    except UsageError as error:
        processes.outlast_sigterm()
        step.give_up(f"on {socket.gethostname()}: {error}")
        raise
