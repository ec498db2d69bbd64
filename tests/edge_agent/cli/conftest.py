import pytest

from tests.support import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, real_time=True)


@pytest.fixture
def agent(bench):
    return bench.agent(records=200)
