import pytest

from tests.support import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, aggregation={"momentum": 0, "look_ahead": 0})


@pytest.fixture
def relay(bench):
    return bench.relay()
