"""Run options: what `-cfg`, `--sbatch` and `.torchxconfig` say, checked and in one spelling."""

from __future__ import annotations

import difflib
import math
import os
import re
import shlex
import signal
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from monarch_hpc.components import layers, torchxconfig
from monarch_hpc.components.flags import NAMES, SWITCHES, format_flags, long_name, one_flag, parse_flags, split_words
from monarch_hpc.components.layers import Options
from monarch_hpc.components.meshes import clean_gpus, parse_count, parse_megabytes, split_gres
from monarch_hpc.config import parse_duration
from monarch_hpc.errors import UsageError

TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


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


def parse_signal(text: str) -> signal.Signals:
    catchable = set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
    known = {name: one for one in catchable for name in (one.name, one.name[3:], str(int(one)))}
    if not (found := known.get(text.upper())):
        hint = " Give the time as -cfg notice=90s." if "@" in text else ""
        raise UsageError(f"{text!r} is no signal that a script can handle, such as USR1 or TERM.{hint}")
    return found


def _flags(text: str) -> str:
    return format_flags(parse_flags(text))


def _time(text: str) -> str:
    return format_time(parse_time(text))


def _names(text: str) -> str:
    return re.sub(r"\s*,\s*", ",", unicodedata.normalize("NFKC", text))


def _gres(text: str) -> str:
    split_gres(text)
    return text


def _switch(text: str) -> str:
    """Leave any other word as it is, since some switches take one: `exclusive=user`."""
    return str(TRUTHS[text.lower()]).lower() if text.lower() in TRUTHS else text


def _megabytes(text: str) -> str:
    return f"{parse_megabytes(text)}M"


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
    "gpus_per_node": (clean_gpus, "GPUs per host: 4 or a100:4"),
    "gres": (_gres, "generic resources per host: gpu:4 or gpu:a100:2,lscratch:100"),
    "cpus_per_task": (lambda text: str(parse_count(text, "The number of CPUs", least=1)), "CPUs per host"),
    "mem": (_megabytes, "memory per host: 64G"),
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
# The cleaners of the other keys: sbatch's flags by name, and TorchX's `nomem`.
FLAG_KEYS: dict[str, Callable[[str], str]] = {
    **{name.replace("-", "_"): _switch if name in SWITCHES else str for name in sorted(NAMES - {"nodes"})},
    **dict.fromkeys(["gpus", "gpus_per_task"], clean_gpus),
    **dict.fromkeys(["mem_per_cpu", "mem_per_gpu", "tmp"], _megabytes),
    **dict.fromkeys(["exclude", "mail_type", "nodelist"], _names),
    "nomem": _switch,
}
_CLEANERS = FLAG_KEYS | {key: cleaner for key, (cleaner, _) in KEYS.items()}
# A shell line may well hold `,output=` or `,input=`, so a flag's name of one word does not end it.
_ENDING_KEYS = [key.replace("_", "[-_]") for key in _CLEANERS if key in KEYS or "_" in key or key == "gpus"]


def _spelling(key: str) -> str:
    return re.sub(r"[-\s]", "_", key.strip().lower().removeprefix("--"))


def known_key(key: str, known: Collection[str], what: str) -> str:
    """Return the known key that `key` spells, or name the nearest."""
    for spelling in (key.strip(), _spelling(key)):
        if spelling in known:
            return spelling
    listed = ", ".join(known)
    if known is _CLEANERS:
        listed = f"{', '.join(KEYS)}, and the names of sbatch's flags"
        if spelling in ("nodes", "hosts"):
            raise UsageError(f"{spelling} is no {what}. A mesh gives the number of hosts, as in --mesh trainers:2.")
    begun = sorted((name for name in known if spelling and name.startswith(spelling)), key=lambda key: key not in KEYS)
    nearest = begun or difflib.get_close_matches(spelling, known, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}? The keys are: {listed}." if nearest else ""
    raise UsageError(f"Unknown {what} {key.strip()!r}.{hint}")


def parse_pairs(texts: Iterable[str], known: Collection[str], free_text: Collection[str], what: str) -> dict[str, str]:
    """Read `key=value,key=value`. The value of a key in `free_text` ends only at a comma before a known key."""
    pairs = {}
    ends = _ENDING_KEYS if known is _CLEANERS else map(re.escape, known)
    any_key, a_known_key = r"[,;](?=\s*[\w-]+\s*=)", rf",(?=\s*(?:{'|'.join(ends)})\s*=)"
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
    # squeue and sacct print GPUs as `gres/gpu:4`, with no key.
    keyed = [text if "gres=" in text else re.sub(r"(^|,)(?=gres[/:]gpu)", r"\1gres=", text, count=1) for text in texts]
    cfg = parse_pairs(keyed, _CLEANERS, _FREE_TEXT, "-cfg key")
    if flags := " ".join([cfg.pop("sbatch", ""), *map(one_flag, sbatch)]).strip():
        cfg["sbatch"] = flags
    return cfg


def clean(cfg: Mapping[str, Any]) -> Options:
    """Check every key and value, and return them in one spelling."""
    options = {}
    for word, value in cfg.items():
        key = known_key(word, _CLEANERS, "-cfg key")
        if isinstance(value, list | tuple):
            value = " ".join(map(one_flag, value)) if key == "sbatch" else ("\n" if key in KEYS else ",").join(value)
        if value is None:
            continue
        text = str(value).strip() if key in _FREE_TEXT else torchxconfig.unquoted(str(value).strip())
        if text and key in FLAG_KEYS:
            long_name(key)  # It refuses the flags that a server cannot take.
        try:
            others = re.findall(r"\n([\w-]+) ?=" if key == "comment" else r"\s([\w-]+)\s*=", text)
            if key not in _FREE_TEXT and (other := next((one for one in others if _spelling(one) in _CLEANERS), None)):
                raise UsageError(f"{text!r} runs into {other}. Part options with commas, or with unindented lines.")
            options[key] = text and _CLEANERS[key](text)
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from None
    return options


def _from_file(section: torchxconfig.Section) -> Options:
    values = section.values
    if section.name == torchxconfig.THEIRS:  # TorchX, too, passes over the keys that it does not know.
        values = {key: value for key, value in values.items() if _spelling(key) in _CLEANERS}
        for key in sorted(key for key in section.values.keys() - values if section.values[key]):
            print(f"monarch: in {section.path}, {key} under [{section.name}] has no effect.", file=sys.stderr)
    try:
        return clean(values)
    except UsageError as error:
        raise UsageError(f"In {section.path}: {error}") from None


def resolve(cfg: Mapping[str, Any]) -> Options:
    """Return `cfg` over the site's defaults. An empty value takes a default away, and sbatch flags add up."""
    options = layers.merge([*map(_from_file, torchxconfig.sections(_FREE_TEXT)), clean(cfg)])
    if "notice" in options and parse_time(options["notice"]) >= (parse_time(options.get("time", "0")) or math.inf):
        raise UsageError(
            f"notice ({options['notice']}) must be shorter than the time limit. "
            "A bare number is in minutes; write seconds as 30s."
        )
    return options


def without_defaults(cfg: Mapping[str, Any]) -> Options:
    """Return `cfg` alone, for this machine, where the cluster's defaults do not apply."""
    return {key: value for key, value in clean(cfg).items() if value}
