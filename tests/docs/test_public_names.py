"""No name that users were given goes away."""

import pkgutil
import re
from pathlib import Path

import pytest

TEXT = Path(__file__).with_name("public_names.txt").read_text()
ROWS = {owner: names for owner, *names in map(str.split, re.findall(r"^\w.*(?:\n .*)*", TEXT, re.MULTILINE))}


def resolve(owner):
    return pkgutil.resolve_name(owner if ":" in owner else f"{owner}:")


@pytest.mark.parametrize("owner", ROWS)
def test_a_module_or_class_has_its_names(owner):
    found = resolve(owner)
    assert [name for name in ROWS[owner] if not hasattr(found, name)] == []


@pytest.mark.parametrize("module", ["monarch_hpc.actor", "monarch_hpc.actor_mesh", "monarch_hpc.proc_mesh"])
def test_a_star_gives_the_whole_actor_api(module):
    starred = {}
    exec(f"from {module} import *", starred)
    assert set(ROWS["monarch_hpc.actor"]) <= set(starred)
