"""One architecture of each family from `transformers`. All the others are in test_all_architectures.py."""

import pytest
from architectures import FAMILIES, assert_trains_as_local_torch, sides  # noqa: F401  (a fixture)


@pytest.mark.parametrize("name", [next(iter(family)) for family in FAMILIES.values()])
def test_one_of_a_family(sides, name):  # noqa: F811
    assert_trains_as_local_torch(*sides, name)
