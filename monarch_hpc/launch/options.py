"""Run options: what `-cfg`, `--sbatch` and `.torchxconfig` say, checked and in one spelling."""

from __future__ import annotations

import configparser
import difflib
import math
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from monarch_hpc.components.meshes import parse_count, parse_megabytes
from monarch_hpc.config import parse_duration
from monarch_hpc.errors import UsageError

Options = dict[str, str]
Flags = dict[str, str | None]
SECTION = "monarch_slurm"

_UNFIT_FLAGS = {"array", "cluster", "clusters", "parsable", "quiet", "test-only", "wait", "wrap"}
_SHORT_FLAGS = {
    "A": "account", "c": "cpus-per-task", "C": "constraint", "d": "dependency", "D": "chdir", "e": "error",
    "G": "gpus", "H": "hold", "J": "job-name", "L": "licenses", "n": "ntasks", "N": "nodes", "o": "output",
    "p": "partition", "q": "qos", "s": "oversubscribe", "t": "time", "w": "nodelist", "x": "exclude",
}  # fmt: skip


def parse_time(text: str) -> float:
    """Return the seconds in a time as SLURM writes it, or in one such as `90m` or `1h30m`."""
    plain = text.strip().lower()
    if plain in ("unlimited", "infinite"):
        return math.inf
    if found := re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,7}(?::[0-9]{1,2}){0,2})", plain):
        parts = [int(part) for part in found[2].split(":")]
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    try:
        return parse_duration(plain)
    except UsageError:
        raise UsageError(f"{text!r} is not a time. Write minutes, H:MM:SS, D-H:MM:SS, or 90m, 2h or 1h30m.") from None


def format_time(seconds: float) -> str:
    if seconds == math.inf:
        return "UNLIMITED"
    minutes, second = divmod(math.ceil(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hour:02}:{minute:02}:{second:02}"


def parse_ports(text: str) -> range:
    first, dash, last = text.partition("-")
    low = parse_count(first, "The first port", 1, 65535)
    return range(low, parse_count(last if dash else first, "The last port", low, 65535) + 1)


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"Cannot read {text!r}: {str(error).lower()}.") from None


def parse_flags(text: str) -> Flags:
    """Read sbatch flags, by long name. A flag with no value maps to None, and `--flag=` to "", which removes it."""
    flags: Flags = {}
    name = None
    for word in split_words(text):
        if found := re.fullmatch(r"--([a-z][a-z-]*)(?:=(.*))?", word, re.DOTALL):
            name = found[1]
            flags[name] = found[2]
        elif word[:1] == "-" and word[1:2] in _SHORT_FLAGS:
            name = _SHORT_FLAGS[word[1]]
            flags[name] = word[2:] or None
        elif name and word[:1] != "-":
            flags[name] = f"{flags[name]} {word}" if flags[name] else word
        else:
            raise UsageError(f"{word!r} is not an sbatch flag. Write its long form, as in --sbatch=--reservation=NAME.")
    if unfit := sorted(_UNFIT_FLAGS.intersection(flags)):
        raise UsageError(
            f"A server is one plain job on this cluster, which monarch tracks by its id. Drop --{unfit[0]}."
        )
    return flags


def _flags(text: str) -> str:
    return shlex.join(f"--{name}" + ("" if value is None else f"={value}") for name, value in parse_flags(text).items())


def _time(text: str) -> str:
    return format_time(parse_time(text))


def _names(text: str) -> str:
    return re.sub(r"\s*,\s*", ",", text)


def _gpus(text: str) -> str:
    model, colon, count = text.rpartition(":")
    return f"{model}{colon}{parse_count(count, 'The number of GPUs')}"


def _ports(text: str) -> str:
    ports = parse_ports(text)
    return f"{ports[0]}-{ports[-1]}"


def _mpi(text: str) -> str:
    if not re.fullmatch(r"none|pmi2|pmix(_v[0-9])?", text.lower()):
        raise UsageError(f"{text!r} is not pmi2, pmix or none.")
    return text.lower()


# Each key's cleaner and meaning.
KEYS: dict[str, tuple[Callable[[str], str], str]] = {
    "partition": (_names, "the partition, or several with commas between"),
    "time": (_time, "the time limit: 30, 1:30:00, 2-12, 90m or 1h30m"),
    "account": (str, "the account to charge"),
    "qos": (str, "the quality of service"),
    "constraint": (str, "features that the nodes must have"),
    "gpus_per_node": (_gpus, "GPUs per host: 4 or a100:4"),
    "cpus_per_task": (lambda text: str(parse_count(text, "The number of CPUs", least=1)), "CPUs per host"),
    "mem": (lambda text: f"{parse_megabytes(text)}M", "memory per host: 64G"),
    "setup": (lambda text: "\n".join(text.splitlines()), "shell lines to run first, such as module load"),
    "wrapper": (lambda text: shlex.join(split_words(text)), "a command, such as a container's, that runs Python"),
    "python": (os.path.expanduser, "the interpreter on the nodes"),
    "interface": (str, "the network interface that daemons listen on"),
    "ports": (_ports, "the ports that may be used: 20000-20100"),
    "notice": (_time, "how long before the time limit job.on_ending runs"),
    "log_dir": (lambda text: os.path.abspath(os.path.expanduser(text)), "where to keep each rank's output"),
    "mpi": (_mpi, "srun's MPI plugin: pmi2, pmix or none"),
    "sbatch": (_flags, "more sbatch flags"),
}
_FREE_TEXT = ("setup", "wrapper", "sbatch")


def known_key(key: str, known: Collection[str], what: str) -> str:
    """Return the known key that `key` spells, or name the nearest."""
    for spelling in (key.strip(), key.strip().lower().replace("-", "_")):
        if spelling in known:
            return spelling
    if spelling in ("nodes", "hosts") and "partition" in known:
        raise UsageError(f"{spelling} is no {what}. A mesh gives the number of hosts, as in --mesh trainers:2.")
    begun = [name for name in known if spelling and name.startswith(spelling)]
    nearest = begun or difflib.get_close_matches(spelling, known, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}? The keys are: {', '.join(known)}." if nearest else ""
    raise UsageError(f"Unknown {what} {key.strip()!r}.{hint}")


def parse_pairs(texts: Iterable[str], known: Collection[str], free_text: Collection[str], what: str) -> dict[str, str]:
    """Read `key=value,key=value`. The value of a key in `free_text` ends only at a comma before a known key."""
    pairs = {}
    any_key, a_known_key = r"[,;](?=\s*[\w-]+\s*=)", rf",(?=\s*(?:{'|'.join(map(re.escape, known))})\s*=)"
    for text in texts:
        rest = [text]
        while rest:
            word, equals, value = rest[0].partition("=")
            if not equals:
                raise UsageError(f"{word!r} has no value. Write each {what} as KEY=VALUE.")
            key = known_key(word, known, what)
            value, *rest = re.split(a_known_key if key in free_text else any_key, value, maxsplit=1)
            pairs[key] = value.strip() if key in free_text else value.strip(" \t\r\n,;")
    return pairs


def parse_cfg(texts: Iterable[str], sbatch: Iterable[str] = ()) -> dict[str, Any]:
    """Read the values of `-cfg` and `--sbatch`."""
    cfg = parse_pairs(texts, KEYS, _FREE_TEXT, "-cfg key")
    if flags := " ".join([cfg.pop("sbatch", ""), *map(_one_flag, sbatch)]).strip():
        cfg["sbatch"] = flags
    return cfg


def _one_flag(text: str) -> str:
    """Quote one `--flag=value`, so that its value stays as it is. Other forms are left for `parse_flags` to split."""
    whole = re.fullmatch(r"--[a-z-]+=.*", text.strip(), re.DOTALL) and not re.search(
        r"""\s--[a-z]|=(["']).*\1$""", text
    )
    return shlex.quote(text.strip()) if whole else text


def clean(cfg: Mapping[str, Any]) -> Options:
    """Check every key and value, and return them in one spelling."""
    options = {}
    for word, value in cfg.items():
        key = known_key(word, KEYS, "-cfg key")
        if isinstance(value, list | tuple):
            value = " ".join(map(_one_flag, value)) if key == "sbatch" else "\n".join(value)
        if value is None:
            continue
        text = str(value).strip()
        if key not in _FREE_TEXT and len(text) > 1 and text[0] == text[-1] in "'\"":
            text = text[1:-1]
        try:
            if key not in _FREE_TEXT and (other := re.search(rf"\s({'|'.join(KEYS)})\s*=", text)):
                raise UsageError(f"{text!r} runs into {other[1]}. Part options with commas, or with unindented lines.")
            options[key] = text and KEYS[key][0](text)
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from None
    return options


def _read_config(path: Path) -> Options:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=["#"])
    try:
        parser.read_string(path.read_text(encoding="utf-8-sig"), path.name)
        spellings = {name: re.sub("[- .]", "_", name.strip().lower()) for name in parser.sections()}
        sections = [name for name, spelling in spellings.items() if spelling == SECTION]
        if not sections and (near := [name for name, spelling in spellings.items() if spelling.startswith("monarch")]):
            raise UsageError(f"there is no section [{SECTION}]. Is that what [{near[0]}] means?")
        return clean({key: value for name in sections for key, value in parser.items(name) if value != "None"})
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, configparser.Error, UsageError) as error:
        raise UsageError(f"In {path}: {' '.join(str(error).split())}") from None


def resolve(cfg: Mapping[str, Any]) -> Options:
    """Return `cfg` over the site's defaults. An empty value takes a default away, and sbatch flags add up."""
    if named := os.environ.get("TORCHXCONFIG"):
        paths = [Path(named)]
    else:  # As in TorchX, the home folder's file wins.
        paths = [path for path in (Path(".torchxconfig"), Path.home() / ".torchxconfig") if os.path.isfile(path)]
    layers = [*map(_read_config, paths), clean(cfg)]
    options = {key: value for layer in layers for key, value in layer.items()}
    options["sbatch"] = _flags(" ".join(layer.get("sbatch", "") for layer in layers))
    options = {key: value for key, value in options.items() if value}
    if "notice" in options and parse_time(options["notice"]) >= (parse_time(options.get("time", "0")) or math.inf):
        raise UsageError(
            f"notice ({options['notice']}) must be shorter than the time limit. "
            "A bare number is in minutes; write seconds as 30s."
        )
    return options


def without_defaults(cfg: Mapping[str, Any]) -> Options:
    """Return `cfg` alone, for this machine, where the cluster's defaults do not apply."""
    return {key: value for key, value in clean(cfg).items() if value}
