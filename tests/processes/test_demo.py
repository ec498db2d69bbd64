import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import wait_for


def processes_under(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [path] * (os.fsencode(folder) in path.read_bytes())
    return found


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_the_demo_learns_and_leaves_no_process_however_it_ends(tmp_path, ending):
    program, environment = [sys.executable, "-m", "edge_agent", "demo"], {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        program, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as demo:
        line = next(
            line for line in demo.stdout if "publishes version" in line and "version 0" not in line
        )
        assert len(processes_under(tmp_path)) >= 4
        demo.send_signal(ending)
        demo.communicate()
    assert float(line.split(": ")[1].split("%")[0]) > 25
    wait_for(lambda: not processes_under(tmp_path))
    assert ending == signal.SIGKILL or not list(tmp_path.glob("edge-agent-demo-*"))
