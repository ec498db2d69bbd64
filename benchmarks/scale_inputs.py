"""Made-up files of any size, for `scale.py`. Each is written by a process of its own."""

import csv
import math
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from scheduler.times import iso
from scheduler.units import DAY

CLASSES = 10
PLANES = 6

RECIPE = """
from torch import nn

CLASSES = [str(number) for number in range({classes})]


def build_model():
    first, second = nn.Linear({inputs}, {width}), nn.Linear({width}, {width})
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear({width}, {classes}))


def prepare(record):
    return record.flatten() - 0.5
"""


def recipe(path: Path, inputs: int, parameters: int) -> None:
    linear = inputs + CLASSES + 2
    width = round((math.sqrt(linear**2 + 4 * parameters) - linear) / 2)
    path.write_text(RECIPE.format(inputs=inputs, width=width, classes=CLASSES))


def arrays(path: Path, count: int, columns: int) -> None:
    x, y = _labelled(count, columns)
    np.savez(path, x=x, y=y)


def table(path: Path, count: int, columns: int) -> None:
    header = ",".join([*(f"x{number}" for number in range(columns)), "label"])
    cells = np.column_stack(_labelled(count, columns))
    np.savetxt(path, cells, ["%.4f"] * columns + ["%d"], ",", header=header, comments="")


def images(folder: Path, count: int, side: int) -> None:
    for number, (values, label) in enumerate(zip(*_labelled(count, side**2), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = (255 * values).astype(np.uint8).reshape(side, side)
        Image.fromarray(pixels).save(folder / str(label) / f"{number}.png")


def constellation(path: Path, count: int) -> None:
    """Polar orbits in six planes, as Iridium's are, with today's date."""
    orbits = [
        {
            "NORAD_CAT_ID": number + 1,
            "EPOCH": iso(time.time()),
            "MEAN_MOTION": 14.342,
            "ECCENTRICITY": 0.0002,
            "INCLINATION": 86.4,
            "RA_OF_ASC_NODE": 31.6 * (number % PLANES),
            "ARG_OF_PERICENTER": 0,
            "MEAN_ANOMALY": 360 * (number // PLANES + number % 2 / 2) / math.ceil(count / PLANES),
            "BSTAR": 0.00002,
        }
        for number in range(count)
    ]
    _write_rows(path, orbits)


def contacts(path: Path, count: int) -> None:
    """Short windows, evenly over the coming year."""
    starts = time.time() + np.linspace(0, 365 * DAY, count)
    _write_rows(path, [{"start": iso(start), "end": iso(start + 600)} for start in starts])


def _labelled(count: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).random((count, columns), np.float32)
    return x, x[:, :CLASSES].argmax(1)


def _write_rows(path: Path, rows: list[dict]) -> None:
    with path.open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    kind, target, *numbers = sys.argv[1:]
    globals()[kind](Path(target), *map(int, numbers))
