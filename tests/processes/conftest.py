from contextlib import ExitStack

import pytest

from tests.processes.field import Field


@pytest.fixture
def field(tmp_path):
    with ExitStack() as cleanup:
        yield lambda *arguments, **options: Field(tmp_path, cleanup, *arguments, **options)
