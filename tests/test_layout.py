"""The tests of a package are in the folder that has its name."""

import pytest
from shell import REPO

pytestmark = pytest.mark.quick

SOURCE, TESTS = REPO / "monarch_hpc", REPO / "tests"
BESIDE_THE_SOURCE = {"docs", "examples", "scripts"}


def folders_with(pattern, root):
    return {path.parent.relative_to(root).as_posix() for path in root.rglob(pattern)}


def test_each_folder_of_tests_is_named_after_a_package():
    assert folders_with("test_*.py", TESTS) - folders_with("__init__.py", SOURCE) - BESIDE_THE_SOURCE == set()


def test_each_top_level_package_has_tests():
    packages = [path.parent.name for path in SOURCE.glob("*/__init__.py")]
    assert packages
    assert [name for name in packages if not any((TESTS / name).rglob("test_*.py"))] == []
