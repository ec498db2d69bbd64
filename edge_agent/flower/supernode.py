"""Running Flower's SuperNode for a hub, for as long as nothing restricts that hub's traffic."""

import ctypes
import os
import signal
import subprocess
import sysconfig
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edge_agent.errors import Failure
from edge_agent.flower.permission import require_ungated_hub
from edge_agent.node.home import Home

NO_OUTSIDE_REQUESTS = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
_WATCH_SECONDS = 0.2
_SET_PARENT_DEATH_SIGNAL = 1


def run(home: Home, options: Sequence[str]) -> None:
    home.paths.require_node()
    with home.orders.sending_ungated():
        require_ungated_hub(home)
        _run_while_allowed(home, options)


def _run_while_allowed(home: Home, options: Sequence[str]) -> None:
    programs = Path(sysconfig.get_path("scripts"))
    if not (program := programs / "flower-supernode").exists():
        raise Failure("Flower is not installed; in a checkout, run: pip install '.[flower]'")
    # The SuperNode starts Flower's other programs by name.
    path = os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)])
    own = {"EDGE_AGENT_HOME": str(home.paths.folder), "PATH": path}
    prctl, asked = ctypes.CDLL(None).prctl, []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: asked.append(number))
    with subprocess.Popen(
        [program, *options],
        env=os.environ | NO_OUTSIDE_REQUESTS | own,
        process_group=0,
        # Left alone, it would go on talking through any later order.
        preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
    ) as supernode:
        try:
            stopping = False
            while supernode.poll() is None:
                require_ungated_hub(home)
                if asked and not stopping:
                    supernode.terminate()
                    stopping = True
                time.sleep(_WATCH_SECONDS)
        finally:
            # Killed, since a polite stop would say goodbye to the SuperLink.
            with suppress(ProcessLookupError):
                os.killpg(supernode.pid, signal.SIGKILL)
    if supernode.returncode and not stopping:
        raise Failure(f"the SuperNode ended with status {supernode.returncode}")
