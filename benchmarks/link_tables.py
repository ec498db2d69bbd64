"""What the link's benchmarks share: the grid of links, and tables in Markdown and JSON."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

from transport.emulation import Quality

LINKS = [(2400, 2.0), (9600, 1.5), (64_000, 2.0), (256_000, 0.7), (2_000_000, 2.0)]
LOSSES = [(0.0, 1), (0.02, 1), (0.1, 1), (0.2, 1), (0.1, 4), (0.2, 4)]
LOSS_HEADS = [f"{loss:.0%}" + (f" in bursts of {n}" if n > 1 else "") for loss, n in LOSSES]
TRANSFER_SECONDS = 60
MEGABYTE = 1_000_000

Row = list[str | float]


def link_name(rate_bps: float, round_trip: float) -> str:
    return f"{rate_bps / 1000:g} kbit/s, {round_trip:g} s"


def usable_bytes(quality: Quality, seconds: float) -> float:
    return seconds * quality.rate_bps / 8 * (1 - quality.loss)


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    return parser


class Tables:
    """Prints each row as it comes, and keeps the file up to date with every finished table."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._tables: dict[str, object] = {}

    def add(
        self, key: str, title: str, heads: list[str], rows: Iterable[Row], decimals: int = 0
    ) -> None:
        print(f"\n{title}\n\n| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
        kept = []
        for row in rows:
            cells = (cell if isinstance(cell, str) else f"{cell:z,.{decimals}f}" for cell in row)
            print(f"| {' | '.join(cells)} |", flush=True)
            kept.append(dict(zip(heads, row, strict=True)))
        self._save(key, {"title": title, "rows": kept})

    def skip(self, key: str, reason: str) -> None:
        print(f"Skipped: {reason}")
        self._save(key, {"skipped": reason})

    def _save(self, key: str, table: object) -> None:
        self._tables[key] = table
        if self._path:
            self._path.write_text(json.dumps(self._tables, indent=1) + "\n")
