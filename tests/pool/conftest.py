import pytest

from monarch_hpc.pool.executor import Pool


@pytest.fixture
def pool(nothing_leaks):
    with Pool(2, scheduler="local") as made:
        yield made
        made.terminate()
