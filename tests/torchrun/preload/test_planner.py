"""The planner against real runs of the scripts that it reads."""

import os
import subprocess
import sys
import sysconfig
import textwrap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from monarch_hpc.extension import modules
from monarch_hpc.torchrun.preload import planner

ENV = {"RANK": "1", "LOCAL_RANK": "1", "TORCHELASTIC_RESTART_COUNT": "0"}
ARGS = ["--gpu", "3"]
PARSER = "import argparse\np = argparse.ArgumentParser(description=__doc__)\np.add_argument('--gpu', type=int)\n"
# Each library prints all that a script can do to it here.
LIBRARY = """
import os, sys
print("loaded", __name__, os.environ.get("A"), os.environ.get("B"), hasattr(os, "patched"), "extra" in sys.path)
"""


class Project:
    def __init__(self, sh):
        self.write, self.folder = sh.write, sh.folder
        self.env = {**ENV, "PYTHONPATH": str(sh.folder / "site-packages"), "PYTHONDONTWRITEBYTECODE": "1"}
        for name in ("one", "two", "three"):
            sh.write(f"site-packages/{name}.py", LIBRARY)

    def plan(self, text=None, program="train.py"):
        if text is not None:
            self.write(program, text)
        is_module = not program.endswith(".py")
        path = modules.import_path(program, is_module, self.env)
        return planner.plan(
            [program, *ARGS], is_module, self.env, path, modules.library_folders(path[1:]), frozenset(ENV)
        )

    def loads(self, *words):
        done = subprocess.run([sys.executable, "-S", *words], env=self.env, capture_output=True, text=True, check=True)
        return [line for line in done.stdout.splitlines() if line.startswith("loaded")]

    def check(self, text):
        """Return how many libraries the plan loads, which must be as the script loads them."""
        steps = self.plan(text).steps
        planned = self.loads("-c", "\n".join(["import importlib.util, os, sys, warnings", *steps]))
        assert planned == self.loads("train.py", *ARGS)[: len(planned)], steps
        return len(planned)


@pytest.fixture
def project(sh, monkeypatch):
    monkeypatch.chdir(sh.folder)
    sh.write("settings.py", "import os\nos.environ['B'] = 'helper'\ndef put(name, value='7'): os.environ[name] = value")
    sh.write("fragile.py", "import os, time\nif time.time(): raise ImportError\nos.environ['A'] = 'never'")
    return Project(sh)


FOLLOWED = [
    "os.environ['A'] = '1'",
    "os.environ['A'] = str(int(os.environ['LOCAL_RANK']) * 2)",
    "os.environ.setdefault('A', f'{os.getenv(\"RANK\")}-x')",
    "os.environ.update({'A': '2'}, B='3')",
    "os.environ.pop('A', None)",
    "os.environ['B'] = os.environ.get('A') or 'none'",
    "os.environ['B'] = 'x' if 'A' in os.environ else str(sys.version_info.major)",
    "for name in ('A', 'B'): os.environ[name] = name.lower()",
    "table = {'A': '4', 'B': '5'}\nfor name, value in table.items(): os.environ[name] = value",
    "if os.environ['TORCHELASTIC_RESTART_COUNT'] != '0': os.environ['A'] = 'again'",
    "os.environ['A'] = sys.argv[2] if len(sys.argv) > 2 else 'none'",
    PARSER + "p.add_argument('--seed', default=time.time())\nos.environ['A'] = str(p.parse_args().gpu + 1)",
    PARSER + "flags, rest = p.parse_known_args()\nos.environ['B'] = f'{flags.gpu}'",
    "import logging\nlog = logging.getLogger(__name__)\nlog.setLevel(logging.INFO)\nlog.info('hello')",
    "import settings",
    "from settings import put\nput('A')",
    "def put():\n    global level\n    level = 'global'\nlevel = 'old'\nput()\nos.environ['A'] = level",
    "class S:\n    def __init__(self, v): self.v = v\n    def put(self): os.environ['A'] = self.v\nS('6').put()",
    "def act(function):\n    function()\n    return function\n@act\ndef put(): os.environ['B'] = 'decorated'",
    "if 'extra' not in sys.path: sys.path.insert(0, 'extra')",
    "try:\n    import absent\nexcept ImportError:\n    os.environ['A'] = 'absent'",
    "try:\n    os.environ['A'] = 'body'\nfinally:\n    os.environ['B'] = 'finally'",
    "def put():\n    try: return 1\n    finally: os.environ['A'] = 'left'\nput()",
    "import warnings\nwarnings.filterwarnings('ignore', category=UserWarning)",
    "began = time.time()\nprint('rank', os.environ['RANK'], began)",
    "with open(f'log{os.getpid()}', 'a') as log: log.write(str(time.time()))",
    "def pick():\n    if time.time(): return 1\n    return 2\nchoice = pick()",
]
OTHERS = [
    "os.environ['A'] = str(time.time() > 0)",
    PARSER + "p.add_argument('-a', default=str(time.time() > 0))\nos.environ['A'] = p.parse_args().a",
    PARSER + "p.add_argument('-a', default='1')\np.set_defaults(a='2')\nos.environ['A'] = p.parse_args().a",
    PARSER + "flags = p.parse_args()\nif time.time(): flags.gpu = 4\nos.environ['A'] = str(flags.gpu)",
    "if time.time(): os.environ['A'] = 'perhaps'",
    "time.time() and os.environ.setdefault('B', 'perhaps')",
    "[os.environ.update(A=value) for value in 'xy']",
    "os.patched = True",
    "setattr(os, 'patched', 1)",
    "exec(\"os.environ['A'] = 'text'\")",
    "(lambda: os.environ.update(A='lambda'))()",
    "table = {'A': 'old'}\nalias = [table]\nalias[0]['A'] = 'new'\nos.environ.update(table)",
    "table = {'A': 'old'}\ntable.clear()\nos.environ.update(table)",
    "hooks = []\nhooks.append(os.environ)\nhooks[0]['A'] = 'held'",
    "hooks = {}\nalias = (hooks,)\nhooks['x'] = os.environ\nalias[0]['x']['A'] = 'held'",
    "def put():\n    if time.time(): return\n    os.environ['A'] = 'never'\nput()",
    "value = 'old'\nwhile value == 'old': value = str(time.time() > 0)\nos.environ['A'] = value",
    "try:\n    import fragile\nexcept ImportError:\n    pass",
    "try:\n    int('x')\n    os.environ['A'] = 'never'\nexcept ValueError:\n    pass",
    "class Base:\n    def __init_subclass__(cls): os.environ['A'] = 'subclass'\nclass Derived(Base): pass",
    "sys.path += ['extra']",
    "if not time.time(): import three",
]
UNSEEN = [  # The libraries here do not show these.
    "assert 'two' not in sys.modules",
    "import random; random.seed(0)",
    "import logging; logging.getLogger('two').setLevel(1)",
    "import logging; logging.basicConfig()",
    "os.putenv('A', '1')",
]
HEAD = "import os, sys, time\n"


@pytest.mark.quick
@pytest.mark.parametrize("statement", FOLLOWED)
def test_the_planner_follows(project, statement):
    assert project.check(f"{HEAD}import one\n{statement}\nimport two") == 2


@pytest.mark.parametrize("statement", [*OTHERS, *UNSEEN])
def test_the_planner_stops_at(project, statement):
    assert project.check(f"{HEAD}import one\n{statement}\nimport two") == 1


def _nest(opening, body):
    return opening.format(textwrap.indent("\n".join(body), "    "))


BLOCKS = [
    "if os.environ.get('A'):\n{}",
    "if not os.environ.get('B'):\n{}",
    "if time.time() < 0:\n{}",
    "for _ in (1, 2):\n{}",
    "def main():\n{}\nif __name__ == '__main__': main()",
    "try:\n{}\nexcept ImportError:\n    os.environ['B'] = 'caught'",
    "try:\n{}\n    import absent\nexcept Exception:\n    pass",
]
IMPORTS = st.sampled_from(["import one", "import two as other", "from three import os as system"])
STATEMENTS = st.recursive(
    st.one_of(IMPORTS, st.sampled_from(FOLLOWED), st.sampled_from(FOLLOWED + OTHERS)),
    lambda inner: st.builds(_nest, st.sampled_from(BLOCKS), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=4,
)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.lists(STATEMENTS, min_size=2, max_size=6))
def test_a_plan_loads_each_library_as_the_script_does(project, statements):
    project.check("\n".join([HEAD, *statements, "import one, two, three"]))


@pytest.mark.quick
def test_a_package_of_registries_and_settings_is_followed_to_its_last_import(project):
    project.write(
        "titan/__init__.py", "from __future__ import annotations\nfrom .registry import *\nimport titan.models"
    )
    project.write(
        "titan/registry.py",
        """
        import contextlib, enum, functools, importlib.util, logging, re, sys, typing
        from dataclasses import dataclass, field
        import one
        __all__ = ["MODELS", "register"]
        logger, T, PATTERN = logging.getLogger(__name__), typing.TypeVar("T"), re.compile("x")
        IS_NEW = tuple(one.__version__.split(".")) >= ("2", "6")
        if sys.version_info < (3, 8) or importlib.util.find_spec("absent") is not None:
            import absent
        with contextlib.suppress(ImportError):
            import absent
        class Mode(enum.Enum):
            FAST = enum.auto()
        @dataclass(frozen=True)
        class Config:
            sizes: list[int] = field(default_factory=list)
        SMALL = {"small": Config(sizes=[1])}
        class Registry:
            def __init__(self, name):
                self.name, self._all = name, {}
            def add(self, name=None):
                def decorate(made):
                    if (name or made.__name__) in self._all:
                        raise ValueError(name)
                    self._all[name or made.__name__] = made
                    return made
                return decorate
        MODELS, SPECS = Registry("models"), []
        def register(function):
            @functools.wraps(function)
            def wrapper(*args):
                return function(*args)
            SPECS.append(wrapper)
            return wrapper
        """,
    )
    project.write(
        "titan/models.py",
        "from . import *\nimport two\n@MODELS.add()\nclass A(two.Module): ...\n@register\ndef b(): ...",
    )
    project.write(
        "titan/train.py",
        """
        import sys
        def main():
            import three
        if __name__ == "__main__":
            try:
                main()
            except KeyboardInterrupt:
                sys.exit(1)
        """,
    )
    plan = project.plan(program="titan.train")
    assert [step for step in plan.steps if step.startswith("import")] == ["import one", "import two", "import three"]


@pytest.mark.quick
def test_files_that_the_script_makes_come_before_what_needs_them(project):
    assert project.check("import os\nopen('log', 'w').close()\nimport settings, one") == 1
    assert not project.plan("open('settings.py', 'w').write('x = 1')\nimport settings, one").steps
    temporary = "import os\nos.makedirs('./tmp', exist_ok=True)\nos.environ['TMPDIR'] = './tmp'\nimport one"
    assert project.check(temporary) == 0
    assert project.check(temporary) == 1


@pytest.mark.quick
def test_a_file_of_the_users_hides_a_library(project):
    project.write("one.py", "import two")
    assert project.plan("import one").steps == ("import two",)


@pytest.mark.parametrize("package", ["_pytest", "hypothesis", "numpy", "sphinx"])
def test_the_planner_reads_a_large_package_as_the_users_own(project, package):
    os.symlink(f"{sysconfig.get_path('purelib')}/{package}", package)
    assert project.plan(f"import one, {package}").steps[0] == "import one"
