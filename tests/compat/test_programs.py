"""Small programs print what they print on torchmonarch 0.7.0, as scripts/tools/record_programs.py has recorded it."""

import sys

import pytest
from shell import REPO

pytestmark = pytest.mark.leak_check


@pytest.mark.parametrize("program", sorted((REPO / "tests/compat/programs").glob("*.py")), ids=lambda path: path.stem)
def test_a_program_prints_what_it_prints_on_monarch(sh, program):
    done = sh.run(sys.executable, program)
    assert (done.stdout, done.stderr) == (program.with_suffix(".txt").read_text(), "")
