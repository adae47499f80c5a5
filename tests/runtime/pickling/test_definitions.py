"""The script's functions and classes do in a proc what they do in plain Python."""

import textwrap

import pytest

# Each defines `check()`, and has the value that it gives.
PROGRAMS = {
    "cached functions": (
        """
        import functools

        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        class Shape:
            @functools.cached_property
            def area(self):
                return fib(10)

            @functools.lru_cache(2)
            def scaled(self, by):
                return self.area * by

        def check():
            return Shape().scaled(2), fib.cache_info().misses, Shape.scaled.cache_info().maxsize
        """,
        (110, 11, 2),
    ),
    "decorators": (
        """
        import contextlib, functools

        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
            return add, lambda: count

        add, total = counter()

        @contextlib.contextmanager
        def counted():
            yield add()

        @functools.singledispatch
        def kind(value):
            return "other"

        @kind.register
        def _(value: int):
            return "number"

        @counted()
        def check():
            return total(), kind(1), kind("")
        """,
        (1, "number", "other"),
    ),
    "dataclasses": (
        """
        import dataclasses, pickle, typing

        Width = typing.NewType("Width", int)
        T = typing.TypeVar("T")

        @dataclasses.dataclass(frozen=True, slots=True)
        class Layer:
            width: "Width"

        @dataclasses.dataclass
        class Config(typing.Generic[T]):
            class Inner(typing.NamedTuple):
                x: int = 1

            name: str
            layers: "list[Layer]" = dataclasses.field(default_factory=list)

        class Row(typing.TypedDict):
            x: int

        def check():
            config = pickle.loads(pickle.dumps(Config[int]("a", [Config.Inner()])))
            layer = typing.get_args(typing.get_type_hints(Config)["layers"])[0]
            required = [one.default is one.default_factory is dataclasses.MISSING for one in dataclasses.fields(Config)]
            return repr(config), required, hasattr(layer(1), "__dict__"), str(typing.get_type_hints(layer)), Row(x=1)
        """,
        ("Config(name='a', layers=[Inner(x=1)])", [True, False], False, "{'width': __main__.Width}", {"x": 1}),
    ),
    "enums": (
        """
        import enum

        class Size(enum.Enum):
            SMALL = (1, "s")
            TINY = (1, "s")
            def __init__(self, layers, letter):
                self.layers = layers
            @classmethod
            def _missing_(cls, value):
                return cls.SMALL

        class Mode(enum.Flag):
            READ, WRITE = 1, 2
            BOTH = 3

        class Colour(str, enum.Enum):
            RED = "red"

        DEFAULT = Size.SMALL

        def check():
            return Size.TINY.layers, Size("?") is DEFAULT, Mode.READ | Mode.WRITE is Mode.BOTH, Colour.RED == "red"
        """,
        (1, True, True, True),
    ),
    "registries": (
        """
        import abc

        MADE, NAMED = [], {}

        class Meta(abc.ABCMeta):
            def __init__(cls, name, *rest, **options):
                super().__init__(name, *rest)
                MADE.append(name)

        class Model(metaclass=Meta):
            def __init_subclass__(cls, key):
                NAMED[key] = cls
            @abc.abstractmethod
            def size(self): ...

        class Small(Model, key="small"):
            def size(self):
                return super().size() or 1

        def check():
            class Local(Small, key="local"): ...
            return MADE, {key: kind().size() for key, kind in NAMED.items()}, set(Model.__abstractmethods__)
        """,
        (["Model", "Small", "Local"], {"small": 1, "local": 1}, {"size"}),
    ),
    "objects that run the script's code when they load": (
        """
        SCALE = 3

        class Tokenizer:
            def __getstate__(self):
                return {"size": 2}
            def __setstate__(self, state):
                self.size = state["size"] * SCALE
            def shared(self):
                return TOKENIZER

        class Unset:
            def __reduce__(self):
                return "UNSET"

        TOKENIZER, UNSET = Tokenizer(), Unset()
        TOKENIZER.size = 6

        def check(value=UNSET):
            return TOKENIZER.shared().size, value is UNSET
        """,
        (6, True),
    ),
    "a singleton, constants and subclasses": (
        """
        import enum

        class Frozen(type):
            def __setattr__(cls, name, value):
                raise AttributeError("frozen")

        class classproperty(property):
            def __get__(self, instance, owner):
                return self.fget(owner)

        class Constants(metaclass=Frozen):
            __slots__ = ()
            @classproperty
            def name(cls):
                return cls.__name__

        class More(Constants): ...

        class Config:
            instance = None
            def __new__(cls):
                cls.instance = cls.instance or super().__new__(cls)
                return cls.instance

        class Colour(str, enum.Enum):
            def __new__(cls, text, code):
                member = str.__new__(cls, text)
                member._value_ = code
                return member
            RED = "red", 1

        CONFIG = Config()
        CONFIG.lr = 2

        def check():
            names = [kind.name for kind in Constants.__subclasses__()]
            return Config() is CONFIG, CONFIG.lr, names, hasattr(Constants(), "__dict__"), Colour(1).upper()
        """,
        (True, 2, ["More"], False, "RED"),
    ),
    "locks and variables": (
        """
        import contextvars, logging, queue, threading

        LOCK, JOBS, LOCAL = threading.RLock(), queue.Queue(), threading.local()
        STEP, LOG = contextvars.ContextVar("step", default=7), logging.getLogger("mine")

        def check():
            with LOCK:
                JOBS.put(STEP.get())
                LOCAL.found = JOBS.get()
            return LOCAL.found, LOG is logging.getLogger("mine")
        """,
        (7, True),
    ),
    "imported objects": (
        """
        Path("settings.py").write_text("CONFIG = {'lr': 1}\\ndef read(): return dict(CONFIG)")
        import settings, xml.dom.minidom
        from os import environ
        from settings import CONFIG as SHARED
        from sys import path, stderr

        SHARED["lr"] = 2

        def check():
            environ["SET_HERE"] = SHARED["new"] = "1"
            dom = [xml.dom.minidom.parseString("<a/>").firstChild.tagName for _ in range(1)]
            return settings.read(), os.getenv("SET_HERE"), path is sys.path, stderr is sys.stderr, dom
        """,
        ({"lr": 2, "new": "1"}, "1", True, True, ["a"]),
    ),
    "names looked up as text": (
        """
        import pickle

        class Unmentioned:
            size = 1

        def relu():
            return "relu"

        def check():
            main = sys.modules["__main__"]
            found = pickle.loads(b"c__main__\\nUnmentioned\\n.")
            return found.size, getattr(main, "re" + "lu")(), hasattr(main, "nothing")
        """,
        (1, "relu", False),
    ),
    "globals and eval": (
        """
        DEPTH = 3

        def gelu():
            return "gelu"

        def check():
            return globals()["ge" + "lu"](), eval("DEPTH + 1")
        """,
        ("gelu", 4),
    ),
    "source": (
        """
        import inspect

        class Net:
            pass  # A net.

        def check():
            return inspect.getsource(Net), Path(__file__).name, __name__, inspect.getmodule(Net).__name__
        """,
        ("class Net:\n    pass  # A net.\n", "script.py", "__main__", "__main__"),
    ),
    "a long chain of functions": (
        """
        exec("def f0(): return 0\\n" + "".join(f"def f{n}(): return f{n - 1}() + 1\\n" for n in range(1, 400)))

        def check():
            return f399()
        """,
        399,
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_proc_gives_what_plain_python_gives(result, name):
    program, expected = PROGRAMS[name]
    assert result(textwrap.dedent(program) + "print((run(start(), check), check()))") == (expected, expected)


def test_torchs_decorators_and_settings(result):
    found = result("""
        import torch, warnings
        from torch.backends import cudnn
        warnings.simplefilter("ignore")

        torch.backends.cuda.matmul.allow_tf32 = True
        cudnn.benchmark = True
        torch.set_default_dtype(torch.float64)
        SHIFT = 1

        @torch.jit.script
        def twice(x):
            return x * 2

        @torch.compile(backend="eager")
        def shifted(x):
            return x + SHIFT

        class Net(torch.nn.Module):
            @torch.compile(backend="eager")
            def forward(self, x):
                return shifted(twice(x))

        @torch.no_grad()
        def check():
            cudnn.deterministic = True
            y = Net()(torch.ones(1, requires_grad=True))
            flags = torch.backends.cuda.matmul.allow_tf32, cudnn.benchmark, torch.backends.cudnn.deterministic
            return y.item(), str(y.dtype), y.requires_grad, flags

        quiet = lambda: warnings.simplefilter("ignore")
        late = this_host().spawn_procs(bootstrap=quiet).spawn("probe", Probe)
        print((run(late, check), cudnn.deterministic))
    """)
    assert found == ((3.0, "torch.float64", False, (True, True, True)), False)


def test_an_optimizer_that_arrives_later_steps_the_procs_model(result):
    assert result("""
        import torch
        MODEL = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(MODEL.weight)
        OPTIMIZER = torch.optim.SGD(MODEL.parameters(), lr=0.5)

        probe = start()
        run(probe, lambda: MODEL(torch.ones(1)).backward())
        run(probe, lambda: OPTIMIZER.step())
        print((run(probe, lambda: MODEL.weight.item()), MODEL.weight.item()))
    """) == (0.5, 1.0)
