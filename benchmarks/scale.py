"""CPU time and peak memory of the real commands, at a usual size and at ten times that.

Time is user and system, with start-up and any worker. Memory is that of the largest process.
A child's peak starts from its parent's, so this script stays small and makes no input itself.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir
from pathlib import Path

from link_tables import Row, Tables, parser_for

INPUTS = Path(__file__).absolute().with_name("scale_inputs.py")
COLUMNS, SIDE, WIDE_INPUTS = 20, 32, 1000
SMALL_MODEL, FEW_RECORDS = 50_000, 2000
PATIENCE_SECONDS = 300


class Shell:
    """Runs commands in the current folder, and keeps the cost of those that are given a name."""

    def __init__(self) -> None:
        self.costs: dict[str, tuple[float, float]] = {}

    def make(self, *words: object) -> None:
        subprocess.run([sys.executable, INPUTS, *map(str, words)], check=True)

    def start(self, home: str, command: str) -> subprocess.Popen:
        words = [sys.executable, "-m", "edge_agent", "--home", home, *command.split()]
        return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def finish(self, process: subprocess.Popen, name: str | None = None) -> str:
        with process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{' '.join(process.args[3:])} failed:\n{printed}")
        if name:
            self.costs[name] = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
        return printed

    def run(self, home: str, command: str, name: str | None = None) -> str:
        return self.finish(self.start(home, command), name)

    def time(self, home: str, command: str, detail: str = "") -> str:
        """Named by its own words, without their options and files."""
        words = (word for word in command.partition(" -")[0].split() if word.isalpha())
        return self.run(home, command, f"`{' '.join(words)}`{detail and ', '}{detail}")


def found(shell: Shell, inputs: int, parameters: int, *, timed: bool = False) -> None:
    run = shell.time if timed else shell.run
    shell.make("recipe", "recipe.py", inputs, parameters)
    run("hub", "hub init --recipe recipe.py --listen 127.0.0.1:0")
    shell.run("agent", "init --name agent --out agent.request")
    run("hub", "hub enroll agent.request --out .")
    run("agent", "join agent.grant --recipe recipe.py --hub 127.0.0.1:4720")


def records(shell: Shell, count: int) -> None:
    found(shell, COLUMNS, SMALL_MODEL)
    shutil.copytree("agent", "other")
    shell.make("table", "records.csv", count, COLUMNS)
    shell.make("arrays", "records.npz", count, COLUMNS)
    shell.time("other", "data add records.csv", "CSV")
    shell.time("agent", "data add records.npz", "npz")
    shell.time("agent", "data add records.npz", "the same again")
    shell.time("agent", "train")
    shell.time("agent", "model evaluate records.npz")
    shell.time("agent", "status")
    shell.time("agent", "data remove 1")


def images(shell: Shell, count: int) -> None:
    found(shell, SIDE**2, SMALL_MODEL)
    shell.make("images", "./images", count, SIDE)
    shell.time("agent", "data add ./images")
    shell.time("agent", "train")


def satellites(shell: Shell, count: int) -> None:
    shell.run("agent", "init --name agent --out agent.request")
    shell.make("constellation", "orbits.csv", count)
    # At this mask and latitude 66 leave no gap, so every answer takes the whole month's passes.
    shell.time("agent", "window satellite orbits.csv --site=50,0 --mask 8 --rate 2400bit")
    look_at_windows(shell)


def contacts(shell: Shell, count: int) -> None:
    shell.run("agent", "init --name agent --out agent.request")
    shell.make("contacts", "contacts.csv", count)
    shell.time("agent", "window import contacts.csv --rate 9.6kbit")
    look_at_windows(shell)


def look_at_windows(shell: Shell) -> None:
    shell.time("agent", "window list --to +30d", "30 days")
    shell.time("agent", "plan --days 30", "30 days")
    shell.time("agent", "status")


def model(shell: Shell, parameters: int) -> None:
    found(shell, WIDE_INPUTS, parameters, timed=True)
    # A member that never reports keeps the first round open for `hub aggregate`.
    shell.run("absent", "init --name absent --out absent.request")
    shell.run("hub", "hub enroll absent.request --out .")
    shell.make("arrays", "records.npz", FEW_RECORDS, WIDE_INPUTS)
    shell.time("agent", "data add records.npz --tier secret")
    shell.time("agent", "train")
    shell.time("agent", "courier export ./stick", "an update")
    shell.time("hub", "courier import ./stick", "an update")
    shell.time("hub", "hub aggregate")
    shell.time("hub", "courier export ./stick", "a model")
    shell.time("agent", "courier import ./stick", "a model, with its trial")
    shell.time("agent", "model export model.safetensors")
    shell.time("agent", "model evaluate records.npz")
    shell.time("hub", "hub report --out report.html")
    shell.time("agent", "status")
    shell.run("hub", "hub revoke absent")
    round_over_loopback(shell)


def round_over_loopback(shell: Shell) -> None:
    """From one waiting update until the version that it makes is deployed."""
    shell.run("agent", "train")
    shell.run("agent", "pause")
    shell.run("agent", "window add --always --rate 100Mbit")
    with ExitStack() as cleanup:
        cleanup.callback((hub := shell.start("hub", "run")).kill)
        wait_for(lambda: json.loads(shell.run("hub", "status --json"))["daemon"])
        port = json.loads(shell.run("hub", "status --json"))["port"]
        deployed = Path("agent/model/deployed.safetensors")
        shell.run("agent", f"config set link.hub 127.0.0.1:{port}")
        shell.run("agent", "config set link.listen 127.0.0.1:0")
        before = deployed.stat().st_mtime_ns
        cleanup.callback((agent := shell.start("agent", "run")).kill)
        wait_for(lambda: deployed.stat().st_mtime_ns != before)
        for name, daemon in ("agent", agent), ("hub", hub):
            daemon.terminate()
            shell.finish(daemon, f"`run`, a round over loopback: the {name}")


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("the daemons did not finish their round")
        time.sleep(0.2)


CASES = {
    "records": (records, 100_000, 1_000_000, f"records of {COLUMNS} numbers"),
    "images": (images, 2000, 20_000, f"PNG files of {SIDE}×{SIDE}"),
    "satellites": (satellites, 7, 66, "satellites"),
    "contacts": (contacts, 2000, 20_000, "single windows"),
    "model": (model, 2_500_000, 25_000_000, "parameters"),
}


def costs(case: Callable[[Shell, int], None], size: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        case(shell := Shell(), size)
    return shell.costs


def rows(names: list[str]) -> Iterator[Row]:
    for case, usual, large, unit in map(CASES.get, names):
        yield [f"**{usual:,} → {large:,} {unit}**", "", "", "", ""]
        before, after = costs(case, usual), costs(case, large)
        for name, (seconds, megabytes) in before.items():
            more_seconds, more_megabytes = after[name]
            yield [
                name,
                f"{seconds:.1f} → {more_seconds:.1f}",
                f"{more_seconds / seconds:.1f}×",
                f"{megabytes:,.0f} → {more_megabytes:,.0f}",
                f"{more_megabytes / megabytes:.1f}×",
            ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed programs are compiled.
    heads = ["Command", "CPU seconds", "Growth", "Peak MB", "Growth of peak"]
    Tables(options.json).add("scale", "Commands at scale", heads, rows(options.cases))


if __name__ == "__main__":
    main()
