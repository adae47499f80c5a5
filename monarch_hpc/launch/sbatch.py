"""The text of a server's batch script. Pure: a dry run, the tests and sbatch all get the same text."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence

from monarch_hpc.components.meshes import Mesh, Needs, format_meshes, needs_of
from monarch_hpc.errors import UsageError
from monarch_hpc.launch import outputs
from monarch_hpc.launch.options import Flags
from monarch_hpc.launch.outputs import CONTROL
from monarch_hpc.launch.plan import Plan
from monarch_hpc.launch.slurm import TAG

# The last three keep the other daemons up when one dies, whatever the site's KillOnBadExit and WaitTime.
_SRUN = "--ntasks-per-node=1 --overlap --whole --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0"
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
read -r SLURM_JOB_START_TIME SLURM_JOB_END_TIME < <(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o '%S %e')
export SLURM_JOB_START_TIME SLURM_JOB_END_TIME"""
_RIVALS = [
    {"requeue", "no-requeue"},
    {"exclusive", "oversubscribe"},
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"gpus-per-node", "gpus-per-task", "gpus"},
]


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


def _resource_flags(needs: Needs, plan: Plan) -> Flags:
    options = plan.options
    flags: Flags = {
        "cpus-per-task": str(needs.cpu) if needs.cpu > 0 else options.get("cpus_per_task"),
        "gpus-per-node": str(needs.gpu) if needs.gpu >= 0 else options.get("gpus_per_node"),
        "mem": f"{needs.mem}M" if needs.mem >= 0 else options.get("mem"),
    }
    asked = {name for name, value in [*flags.items(), *plan.flags.items()] if value}
    if not asked & {"gres"}.union(*_RIVALS[2:]):
        return {"exclusive": None}
    return {name: value for name, value in flags.items() if value and (name, value) != ("gpus-per-node", "0")}


def components(meshes: Iterable[Mesh]) -> list[list[Mesh]]:
    """Group meshes of one host type. Ranks are dealt in this order."""
    groups: dict[Needs, list[Mesh]] = {}
    for mesh in meshes:
        groups.setdefault(needs_of(mesh.host_type), []).append(mesh)
    return list(groups.values())


def component_flags(plan: Plan, log: str) -> list[Flags]:
    """Return the sbatch flags of each component of the job."""
    result = []
    for group in components(plan.meshes):
        flags: Flags = {
            "job-name": plan.name,
            "comment": TAG + format_meshes(plan.meshes),
            "nodes": str(sum(mesh.hosts for mesh in group)),
            "ntasks-per-node": "1",
            **_resource_flags(needs_of(group[0].host_type), plan),
            **{
                key: plan.options[key]
                for key in ("partition", "time", "account", "qos", "constraint")
                if key in plan.options
            },
            "no-kill": None,
            "requeue" if plan.script else "no-requeue": None,
            "output": log,
            "open-mode": "append",
        }
        for name, value in plan.flags.items():
            for rivals in _RIVALS:
                if name in rivals and value != "":
                    flags = {other: kept for other, kept in flags.items() if other not in rivals}
            flags[name] = value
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


def _preamble(plan: Plan, home: str) -> list[str]:
    setup = ["set -e", plan.options["setup"], "set +e", ""] if "setup" in plan.options else []
    return [
        *setup,
        *(f"export {name}={quote(value)}" for name, value in {"MONARCH_HOME": home, **plan.variables()}.items()),
        f"node=({join(plan.command())})",
        "# A daemon gets all that the job has on its node, and nothing of another step's.",
        "unset SLURM_{GPUS,TRES,CPUS}_PER_TASK SRUN_CPUS_PER_TASK ${!SLURM_CPU_BIND*} PMI_FD PMIX_RANK",
        "unset SLURM_GPUS SLURM_GPU_BIND SLURM_GPUS_PER_SOCKET SLURM_NTASKS_PER_{GPU,TRES,CORE,SOCKET}",
        _GPUS,
    ]


def _srun(counts: Sequence[str], mpi: str) -> str:
    """Return the command that starts one daemon on each of `counts` nodes of each component."""
    parts = []
    for index, count in enumerate(counts):
        job = f"$SLURM_JOB_ID+{index}" if len(counts) > 1 else "$SLURM_JOB_ID"
        parts.append(f'--nodes={count} --ntasks={count} $(gpus {job}) \\\n    {_SRUN} \\\n    "${{node[@]}}" serve')
    return f"srun --mpi={mpi} " + " \\\n  : ".join(parts)


def render(plan: Plan, home: str, log: str, mpi: str) -> str:
    """Return the batch script.

    Args:
        home: The store, which the nodes share.
        log: The job's output file, as sbatch's pattern.
        mpi: srun's MPI plugin.
    """
    flags = component_flags(plan, log)
    headers = [_header(component) for component in flags]
    groups = [f"_HET_GROUP_{index}" for index in range(len(headers))] if len(headers) > 1 else [""]
    srun = _srun([f"$SLURM_JOB_NUM_NODES{group}" for group in groups], mpi)
    controller = f'exec "${{node[@]}}" {join(plan.controller())}'
    lines = [
        "#!/bin/bash",
        "# A monarch-hpc server. Edit it as you like, and submit it as often as you like.",
        "# `monarch` knows a queued job by its --comment. Ranks are dealt to --meshes in order.",
        "\n#SBATCH hetjob\n".join(headers),
        "",
        *_redirection(flags[0]),
        *_preamble(plan, home),
        *([_TIMES] if plan.script and "wrapper" in plan.options else []),
        "",
        '"${node[@]}" begin --log="$(readlink /proc/$$/fd/1)" || exit',
        "trap : TERM  # Outlive the signal, so that the daemons have time to clean up.",
        *([f"{srun} &", controller] if plan.script else [srun]),
    ]
    if odd := [line for line in lines if re.search(r"[\ud800-\udfff]", line)]:
        word = next(word for word in odd[0].split() if re.search(r"[\ud800-\udfff]", word))
        raise UsageError(f"A job's paths and names must be UTF-8, but {word!a} holds another byte. Rename it.")
    return "\n".join(lines) + "\n"


def render_step(plan: Plan, home: str, counts: Sequence[int], mpi: str) -> str:
    """Return the script that starts a server on nodes that the user already holds."""
    srun = _srun([str(count) for count in counts], mpi)
    return "\n".join([*_preamble(plan, home), f"exec {srun}"]) + "\n"
