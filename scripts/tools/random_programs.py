"""Writes random torch programs, runs them, and describes what they leave behind. It knows nothing of the engine.

A program grows one statement at a time and runs as it grows, so that each statement gets operands that suit it. One
that raises is usually tried again, and sometimes stays as the program's last.
"""

import contextlib
import random
import re
import string
import textwrap
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

PRELUDE = """\
import copy, io, math, pickle
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

class Cube(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x**3)[1])
    backward = staticmethod(lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad)

class Recurrent(nn.Sequential):
    def forward(self, x):
        return self[0](x)[0]

def local_weights(model):
    with no_mesh.activate():
        return {key: torch.rand(value.shape) for key, value in model.state_dict().items()}
"""
TOPICS = {
    topic: re.findall(r"^\S.*(?:\n .*)*", text, re.MULTILINE)
    for topic, text in re.findall(
        r"^\[(.+)\]\n((?:.+\n)+)", Path(__file__).with_name("program_statements.txt").read_text(), re.MULTILINE
    )
}
# The topic that makes each kind of variable. The others are drawn for their own sake.
MAKERS = {"t": "new", "l": "local tensors", "y": "arrays", "g": "generators", "s": "states"}
MAKERS |= {"m": "modules", "o": "optimizers", "p": "schedulers"}
BLOCKS = ["torch.no_grad()"] * 4 + ["torch.inference_mode()", "torch.autocast('cpu')", "torch.random.fork_rng()"]
FLOATS = ["torch.float32", "torch.float64", "torch.bfloat16", "torch.float16"]
CONSTANTS = {
    "n": ["0", "1", "2", "3", "-1", "0.5", "2.0", "-1.5", "True"],
    "shape": ["(3, 4)"] * 12 + ["(4,)"] * 4 + ["()", "()", "(4, 4)", "(2, 3, 4)", "(3, 1)", "(0, 4)"],
    "float": FLOATS,
    "dtype": [*FLOATS, "torch.int64", "torch.int32", "torch.uint8", "torch.bool"],
    "d": ["0", "-1"],
    "i": ["torch.tensor(1)", "torch.tensor(2)", "torch.arange(3).argmax()", "torch.randint(3, ())"],
    "indices": ["torch.tensor([2, 0])"] * 3 + ["torch.tensor([1, 1])", "torch.tensor([0, -1])", "torch.tensor([0, 3])"],
    "index": [
        "{0|-1|3|1:|:2|::2|1:1|...|None|True|:, 1|..., 1:3|1, 2|:, None|[2, 0]|[0, 0]|[0, 1], [1, 2]|:, [3, 1]|[]|$i|"
        ":, $i|$i, $i|$indices|..., $indices|$indices, $indices|[True, False, True]|torch.tensor([True, False, True])|"
        "torch.tensor(True)}"
    ],
}
TENSORS: dict[str, Callable[[torch.Tensor], bool]] = {
    "a": lambda tensor: True,
    "e": lambda tensor: True,
    "f": lambda tensor: tensor.is_floating_point(),
    "x": lambda tensor: tensor.is_floating_point() and tensor.shape == (3, 4),
    "j": lambda tensor: tensor.dtype is torch.int64,
    "k": lambda tensor: tensor.dtype is torch.bool,
    "z": lambda tensor: tensor.dim() == 0,
    "r": lambda tensor: tensor.requires_grad,
    "w": lambda tensor: tensor.requires_grad and tensor.is_leaf,
}
MOST_ELEMENTS = 48
Facts = dict[str, Any]
_PRELUDE = compile(PRELUDE, "<prelude>", "exec")
_NO_MESH = SimpleNamespace(activate=contextlib.nullcontext)


class Statement(NamedTuple):
    source: str
    template: str


class Raised(NamedTuple):
    at: int  # The number of statements that had run.
    text: str


class Missing(Exception):
    """A statement needs a kind of variable that the program does not have yet."""


class Holes(dict[str, str]):
    """Fills the holes of one statement.

    A capital is a new variable: T and U tensors, V any value, and the kinds of `MAKERS`, whose small letters are old
    ones. The letters of `TENSORS` are old tensors, and b and c are two that broadcast to the statement's first.
    """

    def __init__(self, choose: random.Random, names: dict[str, Any], number: int) -> None:
        self.choose, self.names, self.number = choose, names, number
        self.first: Any = None

    def fill(self, template: str) -> str:
        count = 1
        while count:
            template, count = re.subn(r"{([^{}]*)}", lambda found: self.choose.choice(found[1].split("|")), template)
        return string.Template(template).substitute(self)

    def __missing__(self, hole: str) -> str:
        return self.setdefault(hole, self._filling(hole))

    def _filling(self, hole: str) -> str:
        if hole in CONSTANTS:
            return self.fill(self.choose.choice(CONSTANTS[hole]))
        if hole.isupper():
            return f"t{self.number}b" if hole == "U" else f"{hole.lower()}{self.number}"
        if hole == "batch":
            return self.fill("{$x|torch.randn(3, 4)}")
        if hole == "weights":
            return self.fill("{$m.parameters()|$m.parameters()|$m.parameters()|[$w]}")
        if hole in MAKERS:
            return self._old(hole, lambda value: True)
        if hole in TENSORS:
            name = self._old("t", TENSORS[hole])
            self.first = self.names[name] if self.first is None else self.first
            return name
        shape = (3, 4) if self.first is None else self.first.shape
        return self._old("t", lambda other: not other.dim() or other.shape == shape[-other.dim() :])

    def _old(self, kind: str, suits: Callable[[Any], bool]) -> str:
        found = []
        for name, value in variables(self.names).items():
            with contextlib.suppress(RuntimeError):  # Torch refuses to describe a view whose history it has lost.
                found += [name] * bool(name[0] == kind and suits(value))
        if not found:
            raise Missing(kind)
        return self.choose.choice(found + found[-2:]) if kind not in "mop" else found[-1]


def variables(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if name[1:2].isdigit()}


@lru_cache(4096)
def _compiled(source: str) -> Any:
    return compile(source, "<program>", "exec")


@contextlib.contextmanager
def namespace(no_mesh: Any = _NO_MESH) -> Iterator[dict[str, Any]]:
    """Give a program its globals, and afterwards undo what it has set in torch."""
    names = {"no_mesh": no_mesh}
    exec(_PRELUDE, names)
    try:
        yield names
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)


def execute(program: list[Statement], names: dict[str, Any]) -> Raised | None:
    for at, statement in enumerate(program):
        code = _compiled(statement.source)
        try:
            exec(code, names)
        except Exception as error:
            return Raised(at, f"{type(error).__name__}: {error}")
    return None


def generate(seed: int) -> list[Statement]:
    choose = random.Random(seed)
    topics = [*choose.sample([topic for topic in TOPICS if topic not in MAKERS.values()], 3), "new"]
    length = choose.randint(10, 25)
    program = [Statement(f"torch.manual_seed({seed})", "the seed")]
    while True:
        with namespace() as names:  # A statement that is turned down may have done half its work, so start afresh.
            execute(program, names)
            while len(program) < length:
                statement = _draw(choose, choose.choice(topics) if program[3:] else "new", names, len(program))
                raised = execute([statement], names)
                if raised and len(program) >= 9 and choose.random() < 0.1:
                    return [*program, statement]
                if raised or not all(_is_small(value) for name, value in variables(names).items() if name[0] == "t"):
                    break
                program.append(statement)
            else:
                return program


def _is_small(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.numel() <= MOST_ELEMENTS and tensor.dim() <= 4


def _draw(choose: random.Random, topic: str, names: dict[str, Any], number: int) -> Statement:
    template = choose.choice(TOPICS[topic])
    try:
        source = Holes(choose, names, number).fill(template)
    except Missing as missing:
        return _draw(choose, MAKERS[missing.args[0]], names, number)
    if choose.random() < 0.08:
        source = f"with {choose.choice(BLOCKS)}:\n{textwrap.indent(source, '    ')}"
    return Statement(source, template)


def _is_leaf(tensor: torch.Tensor) -> bool | None:
    try:
        return tensor.is_leaf
    except RuntimeError as error:  # Torch cannot tell for some views whose base has changed.
        if "distributed tensor" in str(error):
            raise
        return None


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        value = value.state_dict(keep_vars=True)
    elif isinstance(value, torch.optim.Optimizer):
        value = value.state_dict()
    elif isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        value = value.get_last_lr()
    elif isinstance(value, torch.Generator):
        value = torch.rand(2, generator=value)
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{path}[{key!r}]", part)
    elif not torch.nn.parameter.is_lazy(value):
        yield path, value
        if isinstance(value, torch.Tensor) and (_is_leaf(value) or value.retains_grad) and value.grad is not None:
            yield f"{path}.grad", value.grad


def _describe(names: dict[str, Any]) -> tuple[Facts, dict[str, torch.Tensor]]:
    """Return the facts that need no tensor's data, and the tensors. A saved random state shows in the later draws."""
    values = {name: value for name, value in variables(names).items() if name[0] != "s"}
    facts: Facts = {}
    tensors: dict[str, torch.Tensor] = {}
    for name, whole in {"the next draw": torch.rand(2), **values}.items():
        for path, value in _leaves(name, whole):
            if not isinstance(value, torch.Tensor):
                facts[f"value of {path}"] = value
                continue
            tensors[path] = value
            strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
            facts[f"dtype of {path}"], facts[f"shape of {path}"] = value.dtype, list(value.shape)
            facts[f"strides of {path}"] = value.numel() and strides
            facts[f"requires_grad of {path}"], facts[f"is_leaf of {path}"] = value.requires_grad, _is_leaf(value)
    return facts, tensors


def contents(tensors: dict[str, torch.Tensor]) -> Facts:
    return {f"value of {path}": one.detach().clone().tolist() for path, one in tensors.items()}


def observe(names: dict[str, Any], read: Callable[[dict[str, torch.Tensor]], list[Facts]]) -> list[Facts]:
    """Return each rank's facts. To show what shares memory, fill each tensor with its own number, and look again."""
    facts, tensors = _describe(names)
    ranks = [facts | rank for rank in read(tensors)]
    with contextlib.suppress(Exception):  # A few gradients are immutable. Then both sides must lack these facts.
        with names["no_mesh"].activate():
            for number, tensor in enumerate(tensors.values()):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.fill_(number)
        facts, tensors = _describe(names)
        for rank, later in zip(ranks, read(tensors), strict=True):
            rank |= {f"aliasing: after the fills, the {key}": value for key, value in (facts | later).items()}
    return ranks


def run_locally(program: list[Statement]) -> Facts | Raised:
    with namespace() as names:
        return execute(program, names) or observe(names, lambda tensors: [contents(tensors)])[0]


def prepare() -> None:
    """Sums depend on the number of threads, so every process gets one."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
