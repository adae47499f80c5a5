"""`NAME:HOSTS[:TYPE]`, as users type it. Daemons read it too, so TorchX loads only for a named resource."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from monarch_hpc.errors import UsageError

UNSET = "__UNSET__"
DEFAULT_MESH = "mesh_0"  # The mesh of a user who named none. It answers to any name.
DEFAULT_PORT = 26600
SPARES = "spares"
MAX_HOSTS = 100_000  # In all the meshes of a server.
MAX_MESHES = 1000
# A role's folders for its procs to import from, in JSON. On PYTHONPATH, their files would shadow what we import.
PATH_VARIABLE = "MONARCH_IMPORT_PATH"

_MEGABYTES = {"k": 2**-10, "": 1, "m": 1, "g": 2**10, "t": 2**20}
_PARTS = {
    **dict.fromkeys(["cpu", "cpus", "cpus_per_task"], "cpu"),
    **dict.fromkeys(["gpu", "gpus", "gpus_per_node", "gpus_per_task", "gres", "gres/gpu"], "gpu"),
    **dict.fromkeys(["mem", "memory"], "mem"),
}
_GPU = re.compile(r"(?:gres[/:])?gpus?(?:[:=]|$)", re.IGNORECASE)  # How sbatch, squeue and sacct begin that resource.


class Needs(NamedTuple):
    """What one host must have. As in TorchX, -1 leaves a part open."""

    cpu: int = -1
    gpu: int = -1
    mem: int = -1
    gpu_model: str = ""


class MeshRequest(NamedTuple):
    name: str
    hosts: int
    host_type: str = UNSET

    def __str__(self) -> str:
        return f"{self.name}:{self.hosts}" + ("" if self.host_type == UNSET else f":{self.host_type}")


def parse_count(text: str, what: str, least: int = 0, most: int = MAX_HOSTS) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or not least <= int(text) <= most:
        raise UsageError(f"{what} must be a whole number from {least} to {most}, not {text!r}.")
    return int(text)


def parse_megabytes(text: str) -> int:
    """Read a size such as `8G` or `1.5 GiB`. As in SLURM, a bare number is in megabytes."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *(?:([kmgt])(?:i?b)?)?", text.strip().lower())
    if not found:
        raise UsageError(f"{text!r} is not an amount of memory. Write it like 500M or 8G.")
    return math.ceil(float(found[1]) * _MEGABYTES[found[2] or ""])


def parse_gpus(text: str) -> tuple[str, int]:
    """Return the model, if any, and the count in `4`, `a100:4`, `gpu`, `gpu:a100`, `gres/gpu:a100=4` and the like."""
    text = "".join(text.split())
    if prefix := _GPU.match(text):
        text = text[prefix.end() :]
        if not re.search(r"(^|[:=])-?[0-9.]*$", text) or prefix[0][-1] not in ":=":  # SLURM's default count is 1.
            text += ":1"
    model, _, count = text.replace("=", ":").rpartition(":")
    if not re.fullmatch(r"[\w.+-]*", model):
        raise UsageError(f"{model!r} is not a model of GPU. Write GPUs like 4, a100:4 or gpu:a100:4.")
    return model, parse_count(count, "The number of GPUs")


def clean_gpus(text: str) -> str:
    """Return GPUs, of one model or several, as `--gpus-per-node` takes them."""
    return ",".join(f"{model}:{count}".removeprefix(":") for model, count in map(parse_gpus, text.split(",")))


def split_gres(text: str) -> tuple[str, str]:
    """Return the GPUs of a `--gres` list, as `clean_gpus` gives them, and its other entries."""
    entries = list(filter(None, "".join(text.split()).split(",")))
    if bare := [entry for entry in entries if entry.isdecimal()]:
        raise UsageError(f"{bare[0]!r} names no resource. For GPUs, write gpu:{bare[0]}.")
    gpus = [clean_gpus(entry) for entry in entries if _GPU.match(entry)]
    return ",".join(gpus), ",".join(entry for entry in entries if not _GPU.match(entry))


def _part(word: str) -> str | None:
    return _PARTS.get(word.strip().lower().replace("-", "_"))


def needs_of(host_type: str) -> Needs:
    """Read a TorchX named resource, or parts such as `cpu=4+gpu=2+mem=8G` and `gres=gpu:a100:2`."""
    if host_type == UNSET:
        return Needs()
    if "=" not in host_type and not _GPU.match(host_type):
        from torchx.specs import named_resources, resource

        try:
            found = resource(h=host_type if host_type in named_resources else host_type.lower())
        except KeyError as error:
            hint = error.args[0] if "Did you mean" in error.args[0] else f"Unknown host type {host_type!r}."
            raise UsageError(f"{hint} A type is a TorchX named resource, or parts like cpu=4+gpu=2+mem=8G.") from None
        return Needs(found.cpu, found.gpu, found.memMB)
    parts: dict[str, int] = {}
    model = ""
    for part in host_type.split("+"):
        word, _, value = ("gpu", "", part) if _GPU.match(part) else part.partition("=")
        key = _part(word)
        if key is None or key in parts or (word.lower() == "gres" and not _GPU.match(value)):
            raise UsageError(
                f"In the host type {host_type!r}, give cpu, gpu and mem at most once. Other resources go in -cfg."
            )
        if key == "gpu":
            model, parts[key] = parse_gpus(re.sub(r"(?i)^gpus?=(?=(gres|gpu)\b)", "", value))
        else:
            parts[key] = parse_megabytes(value) if key == "mem" else parse_count(value, key, least=1)
    return Needs(**parts, gpu_model=model)


def parse_mesh(text: str) -> MeshRequest:
    name, *rest = (part.strip() for part in text.split(":", 2))
    if _part(name.partition("=")[0]) and "=" in name:
        raise UsageError(f"{text!r} is not a mesh. Join the parts of a type with +, as in trainers:2:cpu=4+gpu=2.")
    if not re.fullmatch(r"[^\W\d][\w-]{0,63}", name) or len(rest) not in (1, 2) or not all(rest):
        raise UsageError(f"{text!r} is not a mesh. Write NAME:HOSTS or NAME:HOSTS:TYPE, such as trainers:2.")
    hosts = parse_count(rest[0], f"The number of hosts in the mesh {text!r}", least=1)
    return MeshRequest(name, hosts, *("".join(host_type.split()) for host_type in rest[1:]))


def parse_meshes(texts: str | Iterable[str]) -> list[MeshRequest]:
    """Read meshes. Each text may hold several, with commas between."""
    joined = texts if isinstance(texts, str) else ",".join(texts)
    parts = joined.strip(", ").split(",")
    if len(parts) > MAX_MESHES:
        raise UsageError(
            f"A server has at most {MAX_MESHES} meshes, spares included, not {len(parts)}. "
            "Ask for fewer and larger meshes, and slice them in the script."
        )
    meshes = [parse_mesh(text) for text in parts]
    if (hosts := sum(mesh.hosts for mesh in meshes)) > MAX_HOSTS:
        raise UsageError(f"A server has at most {MAX_HOSTS} hosts, spares included, not {hosts}. Ask for fewer.")
    seen = set()
    for mesh in meshes:
        if mesh.name in seen:
            raise UsageError(f"Two meshes are named {mesh.name!r}. Give each its own name.")
        seen.add(mesh.name)
    return meshes


def format_meshes(meshes: Iterable[MeshRequest]) -> str:
    return ",".join(map(str, meshes))


def metadata_key(mesh_name: str, field: str) -> str:
    return f"monarch/meshes/{mesh_name}/{field}"


def metadata_of(mesh_name: str, host_type: str, gpus: int, transport: str = "tcp") -> dict[str, str]:
    """Return the entries of an AppDef's metadata that mark one of its roles as a mesh."""
    fields = {"host_type": host_type, "gpus": str(gpus), "transport": transport}
    return {metadata_key(mesh_name, field): value for field, value in fields.items()}
