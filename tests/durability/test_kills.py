"""Real daemons and workers, killed at random, keep the promises and go on learning."""

import resource
import secrets
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.durability.kills import IDLE, STARTING, Fleet
from tests.support import rows

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


@pytest.mark.skipif(
    _YAMA.exists() and int(_YAMA.read_text()) > 1, reason="a child's stack cannot be read here"
)
@pytest.mark.parametrize(
    ("agents", "kills"), [(1, 2), pytest.param(2, 200, marks=pytest.mark.long)]
)
def test_a_fleet_outlives_random_kills(tmp_path, agents, kills):
    print("seed", seed := secrets.randbits(32))
    with ExitStack() as cleanup:
        fleet = Fleet(tmp_path, cleanup, agents, seed)
        try:
            for _ in range(kills):
                fleet.kill_one()
        finally:
            for (who, work), count in sorted(fleet.hits.items()):
                print(f"{count:4}  {who}: {work}")
        fleet.go_on()
    at_work = sum(n for (_, work), n in fleet.hits.items() if work not in (IDLE, STARTING))
    counted = len(rows(fleet.field.hub, "updates", state="counted"))
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"{kills} kills, {at_work} at work and {fleet.mid_commit} inside a write to SQLite")
    print(f"{fleet.silences} restarts under silence; {counted} updates in {fleet.version} versions")
    print(f"{seconds:.0f} CPU seconds in daemons and workers")
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text()
    assert at_work >= 0.7 * kills - 3
