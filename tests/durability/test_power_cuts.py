"""Each call that changes a file fails in its turn, and the power is cut after each."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.durability.stories import STORIES

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="shim.c needs gcc")

FLAWED = {
    "no fsync of files": "data add",
    "no fsync of folders": "emcon set silent",
    "synchronous=OFF": "train",
    "synchronous=FULL": "train",
}


def run_rig(folder, *tasks):
    source, shim = Path(__file__).with_name("shim.c"), folder / "shim.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", shim, source, "-ldl"], check=True)
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.durability.rig", folder, json.dumps(tasks)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LD_PRELOAD": str(shim)},
    )
    return list(map(json.loads, printed.splitlines()))


def require_no_fault(reports):
    totals = Counter()
    for report in reports:
        totals.update(report["totals"])
        assert report["totals"]["calls"]
        print(report["work"], *(f"{count:.0f} {name}," for name, count in report["totals"].items()))
    print(len(reports), "works:", *(f"{count:.0f} {name}," for name, count in totals.items()))
    assert [fault for report in reports for fault in report["faults"]] == []


def test_a_few_points_of_each_work_hold_and_a_missing_sync_is_caught(tmp_path):
    reports = run_rig(
        tmp_path,
        *({"story": story, "points": 1} for story in ("by_courier", "by_link")),
        *(
            {"story": "by_courier", "works": [work], "points": 0, "flaw": flaw}
            for flaw, work in FLAWED.items()
        ),
    )
    require_no_fault([report for report in reports if not report["flaw"]])
    assert {report["flaw"] for report in reports if report["faults"]} == FLAWED.keys()


@pytest.mark.long
@pytest.mark.parametrize("story", STORIES)
def test_every_point_of_every_work_holds(tmp_path, story):
    require_no_fault(run_rig(tmp_path, {"story": story}))
