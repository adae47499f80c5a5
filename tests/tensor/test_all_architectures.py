"""Architectures from `transformers` train on a mesh as they do in local torch, to the last bit."""

import pytest
from architectures import CONFIGS, assert_trains_as_local_torch, sides  # noqa: F401  (a fixture)

pytestmark = pytest.mark.libraries


@pytest.mark.parametrize("name", CONFIGS)
def test_an_architecture(sides, name):  # noqa: F811
    assert_trains_as_local_torch(*sides, name)
