"""Options from several places, joined into one request. The later place wins, whichever way each spells a thing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from monarch_hpc.components.flags import NAMES, RIVALS, SWITCHES, Flags, format_flags, parse_flags
from monarch_hpc.components.meshes import SPARES, MeshRequest, needs_of, parse_count, split_gres
from monarch_hpc.errors import UsageError

Options = dict[str, str]

# The keys that stay keys. Any other that is an sbatch flag's name becomes that flag.
_GPU_KEYS = ("gpus_per_node", "gres_gpus", "gpus_per_task", "gpus")
_KEPT = {"partition", "time", "account", "qos", "constraint", "cpus_per_task", "mem", *_GPU_KEYS}
_GROUPS = [*RIVALS[:-1], {*RIVALS[-1], "gres-gpus"}]
_UNSET = "\0"  # In place of a flag's value: the layers beneath do not give it.


def _group(name: str) -> set[str]:
    name = name.removeprefix("--").replace("_", "-")
    return next((group for group in _GROUPS if name in group), {name})


def _entries(layer: Options) -> Flags:
    """Return a layer's keys, and its flags as `--name`. The GPUs of a `gres` list get an entry of their own."""
    entries: Flags = {f"--{name}": value for name, value in parse_flags(layer.get("sbatch", "")).items()}
    if gres := entries.get("--gres"):
        gpus, others = split_gres(gres)
        entries |= {"--gres": others or _UNSET, **({"--gres-gpus": gpus} if gpus else {})}
    for key, value in layer.items():
        flag = key.replace("_", "-")
        if key == "gres":
            gpus, others = split_gres(value)
            entries |= {"--gres": others or _UNSET, **({"gres_gpus": gpus} if gpus or not value else {})}
        elif key == "nomem":
            entries |= {"--mem": ""} if value == "true" else {}
        elif key in _KEPT or flag not in NAMES:
            entries[key] = value
        elif (key, value) == ("requeue", "false"):
            entries["--no-requeue"] = None
        else:
            entries[f"--{flag}"] = {"true": None, "false": ""}.get(value, value) if flag in SWITCHES else value
            entries |= {} if value else {f"--{flag}": _UNSET}
    return entries


def merge(layers: Iterable[Options]) -> Options:
    """Join clean options. An empty value takes away what earlier layers gave, and other sbatch flags add up."""
    merged: Flags = {}
    for entries in map(_entries, layers):
        # An empty key clears a resource however it was asked for. Removing a flag leaves its rivals.
        given = [name for name, value in entries.items() if not (name[:2] == "--" and value in ("", _UNSET))]
        merged = {name: value for name, value in merged.items() if _group(name) not in map(_group, given)} | entries
    flags = {name[2:]: value for name, value in merged.items() if name[:2] == "--" and value != _UNSET}
    if (gpus := flags.pop("gres-gpus", None)) and flags.get("gres") != "":
        flags["gres"] = ",".join(filter(None, [*(f"gpu:{one}" for one in gpus.split(",")), flags.get("gres")]))
        flags.setdefault("gpus-per-node", "")  # Else a host type's GPUs would contradict it.
    merged["sbatch"] = format_flags(flags)
    return {key: value for key, value in merged.items() if value and key[:2] != "--"}


def _scaled(gpus: str, times: int, hosts: int) -> str:
    parts = []
    for model, colon, count in (part.rpartition(":") for part in gpus.split(",")):
        each, left = divmod(int(count) * times, hosts)
        if left:
            raise UsageError(
                f"gpus counts the whole job's GPUs, as in sbatch, and {hosts} hosts cannot share {count} evenly. "
                "For the GPUs of each host, give gpus_per_node."
            )
        parts.append(f"{model}{colon}{each}")
    return ",".join(parts)


def fit(options: Mapping[str, str], meshes: Sequence[MeshRequest]) -> Options:
    """Return the options with every way of counting GPUs as `gpus_per_node`, and check any count of tasks."""
    flags = parse_flags(options.get("sbatch", ""))
    tasks = parse_count(flags.get("ntasks-per-node") or "1", "--ntasks-per-node", least=1)
    nodes = int(text) if (text := flags.get("nodes") or "").isdecimal() else 0
    hosts = nodes or sum(mesh.hosts for mesh in meshes)
    if flags.get("ntasks") and flags["ntasks"] != str(hosts * tasks):
        raise UsageError(
            "Drop --ntasks. The meshes give the number of hosts, as in --mesh trainers:2, "
            "and the script gives the procs on each, with spawn_procs(per_host=...)."
        )
    sharing = nodes or sum(mesh.hosts for mesh in meshes if mesh.name != SPARES and needs_of(mesh.host_type).gpu < 0)
    scales = {"gpus_per_task": (tasks, 1), "gpus": (1, sharing or 1)}
    counts = {_scaled(options[key], *scales.get(key, (1, 1))) for key in _GPU_KEYS if key in options}
    if len(counts) > 1:
        raise UsageError(f"The options ask for both {' and '.join(sorted(counts))} GPUs on each host. Keep one.")
    others = {key: value for key, value in options.items() if key not in _GPU_KEYS}
    return others | {"gpus_per_node": counts.pop()} if counts else others
