"""Paths that no job can use are refused before the queue."""

import re

import pytest

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--output=a\\b/%x.out", "expand %x .* a backslash"),
        ("--error=a\tb/%N.err", "expand %N .* a control character"),
        ("--chdir=a\nb", r"control character '\\n'"),
        ("--output=caf\udce9/%j.out", "must be UTF-8"),
    ],
    ids=["backslash", "tab", "newline", "latin-1"],
)
def test_the_refusal_names_the_character(user, flag, cause):
    assert re.search(cause, user.refused("create", "--dryrun", f"--sbatch={flag}"))
