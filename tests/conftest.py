from pathlib import Path

import pytest


@pytest.fixture
def cases():
    """The folder of public reference cases, which lies beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("the reference cases are not beside this checkout")
    return folder
