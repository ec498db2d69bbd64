import json
import os
import sys
from pathlib import Path

import pytest

# Test processes share the cores, and torch spins on threads that it cannot get.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Flower reads these on import, and would otherwise call home.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")


@pytest.fixture
def cases():
    """The folder of public reference cases, which lies beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("the reference cases are not beside this checkout")
    return folder


@pytest.fixture
def bench(tmp_path):
    from tests.support import Bench

    return Bench(tmp_path)


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs a command, checks its exit status, and returns its JSON or else all that it printed."""
    from edge_agent.cli.main import main

    def run(home, *words, status=0):
        folder = getattr(getattr(home, "paths", None), "folder", home)
        monkeypatch.setattr(sys, "argv", ["edge-agent", "--home", str(folder), *map(str, words)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capfd.readouterr()
        assert stop.value.code == status, out + err
        assert "Traceback" not in err
        return json.loads(out) if "--json" in words and out else out + err

    return run
