"""Fuzz every parser: `python benchmarks/fuzz.py [--count N] [--seed N] [PARSER...]`.

Good input is damaged at random and then read and used. A fault is any error that is not a plain
refusal, or a broken check on what was accepted. The exit status is 1 if there is one.
"""

import argparse
import logging
import resource
import sys
import tempfile
import traceback
from pathlib import Path

from tests.bad_input.fuzzing import TARGETS, run

# These take milliseconds for each input, so they get this many times fewer.
SLOWER = {"message bodies": 4, "calendars": 4, "orbital elements": 2, "grants": 20}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", metavar="PARSER", help=", ".join(TARGETS))
    parser.add_argument("--count", type=int, default=40_000, help="inputs for each fast parser")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.parsers) - TARGETS.keys():
        parser.error(f"there is no parser {unknown.pop()!r}")

    logging.disable(logging.WARNING)  # the link's, about bundles that do not match their ids
    print(
        "| Parser | Inputs | Accepted | Refused | Faults | Slowest, CPU ms |\n" + "|---" * 6 + "|"
    )
    faults = {}
    for name in options.parsers or TARGETS:
        count = options.count // SLOWER.get(name, 1)
        with tempfile.TemporaryDirectory() as folder:
            totals = run(name, count, options.seed, Path(folder))
        cells = count, totals.accepted, totals.refused, len(totals.faults), totals.slowest * 1000
        print(f"| {name} | " + " | ".join(f"{cell:,.0f}" for cell in cells) + " |", flush=True)
        for fault in totals.faults:
            place = traceback.extract_tb((fault.__cause__ or fault).__traceback__)[-1]
            faults[name, place.filename, place.lineno] = fault
    print(f"\nPeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB")
    for fault in faults.values():
        traceback.print_exception(fault, limit=-6)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
