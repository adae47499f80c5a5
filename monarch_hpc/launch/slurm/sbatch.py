"""The text of a server's batch script. A dry run, the tests and sbatch all get the same text."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence

from monarch_hpc.components.flags import RIVALS, Flags
from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.components.meshes import MeshRequest, Needs, format_meshes, needs_of
from monarch_hpc.errors import UsageError
from monarch_hpc.launch.slurm import TAG, outputs
from monarch_hpc.launch.slurm.outputs import CONTROL
from monarch_hpc.runtime.base import system

# The last three keep the other daemons up when one dies, whatever the site's KillOnBadExit and WaitTime.
_SRUN = "--ntasks-per-node=1 --overlap --whole --cpu-bind=none --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0"
_STEP = """\
# A daemon gets all that the job has on its node, whatever the job's tasks, another step or the shell have asked for.
unset PMI_FD PMIX_RANK $(compgen -e | grep -Ex \\
  -e 'S(LURM|RUN)_(CPUS|GPUS|MEM|NTASKS|THREADS|TRES)_PER_(TASK|CPU|GPU|TRES|CORE|SOCKET).*' \\
  -e 'SLURM_(GPUS|GRES|HINT|EXACT|EXCLUSIVE|DISTRIBUTION|HOSTFILE)(_HET_GROUP.*)?' \\
  -e 'SLURM_((CPU|MEM|GPU|TRES)_BIND.*|BCAST|LABELIO|SRUN_MULTI|STD.*MODE)|SRUN_(INPUT|OUTPUT|ERROR)')
export SLURM_OOM_KILL_STEP=0  # One proc that runs out of memory must not end them all. The flag needs SLURM 24.11.
array_task=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}"""
_STORE_CHECK = """\
# SLURM 23.02 and later make a log's folder, so on a node's own disk there may be an empty store.
[[ -e $MONARCH_HOME/key ]] ||
  { echo "monarch: cannot see $MONARCH_HOME. Set MONARCH_HOME to a shared folder."; exit 1; }"""
_TRAPS = f"""\
# The daemons decide what a warning means. WINCH says that a script outside the job has finished with it.
trap : {" ".join(number.name.removeprefix("SIG") for number in system.WARNINGS)}
for name in USR1 USR2; do trap "kill -$name \\$!" $name; done  # For --signal=B:, which spares the daemons' srun.
released=; trap 'released=1' WINCH"""
_END = """\
while wait $!; status=$?; kill -0 $! 2>/dev/null && [[ ! $released ]]; do :; done
timeout 10 tail --pid=$! --sleep-interval=0.02 -f /dev/null  # srun may be waiting for a node that is dead.
exec "${node[@]}" end $status"""
_GPUS = """
# Only --gpus-per-node gives a step all the job's GPUs. So ask for as many as every node has.
gpus() {
  scontrol --details show job "$1" | awk '
    /TresPerNode=.*gpu/ { inherited = 1 }
    /^ +Nodes=/ { split($0, part, /[=,]gpu[^(,]*:/); if (!nodes++ || part[2] + 0 < least) least = part[2] + 0 }
    END { if (least && !inherited) print "--gpus-per-node=" least }'
}"""
_TIMES = """
# The wrapper may hide SLURM's commands, and only SLURM 23.02 and later set these.
read -r SLURM_JOB_START_TIME SLURM_JOB_END_TIME < <(
  SLURM_TIME_FORMAT=%s squeue -h -j "${array_task:-$SLURM_JOB_ID}" -o '%S %e')
export SLURM_JOB_START_TIME SLURM_JOB_END_TIME"""
_MEMORY, _CPUS, _GPU_FLAGS = RIVALS[2:]
_KEYS_AS_FLAGS = ("partition", "time", "account", "qos", "constraint")
_UNFIT = {"array-inx", "wait", "export", "error", "input"}  # For a server, which is one plain job with one log.


def quote(text: str) -> str:
    """Return one shell word, on one line."""
    if "\0" in text:
        raise UsageError(f"{text!r} holds a NUL character, which no command can take.")
    if not CONTROL.search(text):
        return shlex.quote(text)
    return "$'" + re.sub(r"[\x00-\x1f\x7f'\\]", lambda found: f"\\x{ord(found[0]):02x}", text) + "'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def _directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH --{name}"
    if name in ("chdir", "input") and (found := CONTROL.search(value)):
        raise UsageError(f"--{name} cannot take {value!r}, which holds the control character {found[0]!r}. Rename it.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", CONTROL.sub(" ", value)) + '"'
    return f"#SBATCH --{name}={value}"


def _resource_flags(needs: Needs, spec: JobSpec) -> Flags:
    options, gpus = spec.options, f"{needs.gpu_model}:{needs.gpu}".removeprefix(":")
    flags: Flags = {
        "cpus-per-task": str(needs.cpu) if needs.cpu > 0 else options.get("cpus_per_task"),
        "gpus-per-node": gpus if needs.gpu >= 0 else options.get("gpus_per_node"),
        "mem": f"{needs.mem}M" if needs.mem >= 0 else options.get("mem"),
    }
    asked = {name for name, value in [*flags.items(), *spec.flags.items()] if value}
    if not asked & {"gres"}.union(*RIVALS[2:]):
        return {"exclusive": None}
    return {name: value for name, value in flags.items() if value and (name, value) != ("gpus-per-node", "0")}


def _variable(flag: str) -> str:
    return "SBATCH_" + {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}.get(flag, flag).upper().replace("-", "_")


def overruled_variables(spec: JobSpec) -> dict[str, str]:
    """Return what to make of the `SBATCH_*` variables that would beat the script. The empty value unsets one."""
    flags = {name: value for component in component_flags(spec, "-") for name, value in component.items()}
    asked = {*flags, *(["gpus"] if "gpu" in (flags.get("gres") or "") else [])}
    names = asked.union(_UNFIT, *(rivals for rivals in RIVALS if rivals & asked))
    names |= {"tres-per-task"} if asked & (_CPUS | _GPU_FLAGS) else set()
    changes = dict.fromkeys(map(_variable, names), "")
    if asked & _GPU_FLAGS:
        others = [part for part in os.environ.get("SBATCH_GRES", "").split(",") if not re.match("(gres[/:])?gpu", part)]
        changes.setdefault("SBATCH_GRES", ",".join(others))
    return {name: value for name, value in changes.items() if os.environ.get(name, value) != value}


def components(meshes: Iterable[MeshRequest]) -> list[list[MeshRequest]]:
    """Group meshes of one host type. Ranks are dealt in this order."""
    groups: dict[Needs, list[MeshRequest]] = {}
    for mesh in meshes:
        groups.setdefault(needs_of(mesh.host_type), []).append(mesh)
    return list(groups.values())


def component_flags(spec: JobSpec, log: str) -> list[Flags]:
    """Return the sbatch flags of each component of the job."""
    result = []
    for group in components(spec.meshes):
        flags: Flags = {
            "job-name": spec.name,
            "comment": TAG + format_meshes(spec.meshes),
            "nodes": str(sum(mesh.hosts for mesh in group)),
            "ntasks-per-node": "1",
            **_resource_flags(needs_of(group[0].host_type), spec),
            **{key: spec.options[key] for key in _KEYS_AS_FLAGS if key in spec.options},
            "no-kill": None,
            "requeue" if spec.script else "no-requeue": None,
            "output": log,
            "open-mode": "append",
        }
        for name, value in spec.flags.items():
            for rivals in RIVALS:
                if name in rivals and value != "":
                    flags = {other: kept for other, kept in flags.items() if other not in rivals}
            flags[name] = value
        if "-" in (flags.get("nodes") or "") and flags.get("ntasks-per-node") == "1":
            del flags["ntasks-per-node"]  # That is the default, and with it SLURM 22.05 gives only the range's least.
        names_memory = any(name in flags or _variable(name) in os.environ for name in _MEMORY)
        if flags.get("exclusive", "") is None and not names_memory:
            flags["mem"] = "0"  # --exclusive gives all of a node but its memory.
        for name in ("output", "error"):
            if text := flags.get(name):
                flags[name] = outputs.anchored(text, flags.get("chdir") or ".")
        result.append({name: value for name, value in flags.items() if value != ""})
    return result


def _own_outputs(flags: Flags) -> dict[str, str]:
    """Return the patterns of `--output` and `--error` that the script must open itself."""
    return {name: text for name in ("output", "error") if outputs.is_beyond_slurm(text := flags.get(name) or "")}


def _header(flags: Flags) -> str:
    return "\n".join(_directive(*flag) for flag in (flags | dict.fromkeys(_own_outputs(flags), os.devnull)).items())


def _redirection(flags: Flags) -> list[str]:
    arrow = ">" if flags.get("open-mode") == "truncate" else ">>"
    words = [
        f"{1 if name == 'output' else 2}{arrow}" + '"$SLURM_JOB_ID"'.join(map(quote, outputs.around_id(text)))
        for name, text in _own_outputs(flags).items()
    ]
    if words and "error" not in flags:
        words.append("2>&1")
    return [f"exec {' '.join(words)} || exit  # SLURM cannot name this path.", ""] if words else []


def _preamble(spec: JobSpec, home: str) -> list[str]:
    setup = ["set -e", spec.options["setup"], "set +e", ""] if "setup" in spec.options else []
    return [
        *setup,
        *(f"export {name}={quote(value)}" for name, value in {"MONARCH_HOME": home, **spec.variables()}.items()),
        f"node=({join(spec.to_argv())})",
        _STEP,
        _GPUS,
    ]


def _srun(counts: Sequence[str], mpi: str, task: str = '"${node[@]}" serve') -> str:
    """Return the command that starts one task, by default a daemon, on each of `counts` nodes of each component."""
    parts = []
    for index, count in enumerate(counts):
        job = f"$SLURM_JOB_ID+{index}" if len(counts) > 1 else "${array_task:-$SLURM_JOB_ID}"
        parts.append(f"--nodes={count} --ntasks={count} $(gpus {job}) \\\n    {_SRUN} \\\n    {task}")
    return f"srun --mpi={mpi} " + " \\\n  : ".join(parts)


def render(spec: JobSpec, home: str, log: str, mpi: str) -> str:
    """Return the batch script.

    Args:
        home: The store, which the nodes share.
        log: The job's output file, as sbatch's pattern.
        mpi: srun's MPI plugin.
    """
    flags = component_flags(spec, log)
    headers = [_header(component) for component in flags]
    groups = [f"_HET_GROUP_{index}" for index in range(len(headers))] if len(headers) > 1 else [""]
    srun = _srun([f"$SLURM_JOB_NUM_NODES{group}" for group in groups], mpi)
    lines = [
        "#!/bin/bash",
        "# A monarch-hpc server. Edit it as you like, and submit it as often as you like.",
        "# `monarch` knows a queued job by its --comment. Ranks are dealt to --meshes in order.",
        "\n#SBATCH hetjob\n".join(headers),
        "",
        *_redirection(flags[0]),
        *_preamble(spec, home),
        *([_TIMES] if spec.script and "wrapper" in spec.options else []),
        "",
        _STORE_CHECK,
        _TRAPS,
        '"${node[@]}" begin --log="$(readlink /proc/$$/fd/1)" || exit',
        f"{srun} &",
        f'exec "${{node[@]}}" {join(spec.script_verb())}' if spec.script else _END,
    ]
    if odd := [line for line in lines if re.search(r"[\ud800-\udfff]", line)]:
        word = next(word for word in odd[0].split() if re.search(r"[\ud800-\udfff]", word))
        raise UsageError(f"A job's paths and names must be UTF-8, but {word!a} holds another byte. Rename it.")
    return "\n".join(lines) + "\n"


def render_here(command: Sequence[str]) -> str:
    """Return the script that runs a command as a step with all that the job has on this node."""
    return "\n".join([_STEP, _GPUS, "exec " + _srun(["1"], "none", f'--nodelist="$SLURMD_NODENAME" {join(command)}')])


def render_step(spec: JobSpec, home: str, counts: Sequence[int], mpi: str) -> str:
    """Return the script that starts a server on nodes that the user already holds."""
    srun = _srun([str(count) for count in counts], mpi)
    return "\n".join([*_preamble(spec, home), f"exec {srun}"]) + "\n"
