import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MOUNT = 'mount -t tmpfs -o size=24m small "$SMALL_DISK" && exec "$@"'


def test_a_disk_that_is_really_full(tmp_path):
    def with_small_disk(*command):
        isolated = "unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh"
        environment = os.environ | {"SMALL_DISK": str(tmp_path / "disk")}
        return subprocess.run(
            [*isolated, *command], env=environment, capture_output=True, text=True, timeout=380
        )

    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or with_small_disk("true").returncode:
        pytest.skip("this user may not mount a tmpfs in a namespace")
    tests = Path(__file__).with_name("on_a_small_disk.py")
    options = f"--basetemp={tmp_path / 'rest'}", "-p", "no:cacheprovider", "--durations=3"
    done = with_small_disk(sys.executable, "-m", "pytest", tests, *options)
    assert done.returncode == 0, done.stdout + done.stderr
