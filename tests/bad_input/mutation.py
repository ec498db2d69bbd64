"""Seeded damage to good input: as bytes, as text, or as the values in a CBOR body."""

import math
import re

import cbor2

NUMBERS = [0, 1, -1, 2, 31, 127, 128, 255, 65_536, 2**30, 2**32, 2**53 - 1, 2**63, 2**64 - 1]
NUMBERS += [0.0, 0.5, 1e-6, 1e-300, 1e11, 1e19, 1e308, -1e308, math.inf, math.nan]
VALUES = [*NUMBERS, None, True, "", "x", "1", b"", bytes(8), bytes(32), bytes(300), [], [[]], {}]
VALUES += [{"x": {}}, {1: 2}, 2**80, cbor2.CBORTag(35, "a"), cbor2.undefined]
WORDS = ["", "0", "-1", "1e999", "nan", "9" * 30, "9" * 5000, "00010101", "99991231", "²", "٣"]
WORDS += [*"\n\t\0\"',;:=.[]{}<>/\\ ", "  ", "\n ", "sep=", "now", "P9999999D", "-PT1H", "Z"]


def of_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, length = rng.randint(0, len(data)), rng.choice([1, 1, 2, 8, 128])
        part = data[at : at + length]
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in part)
        others = [b"", part * 2, rng.randbytes(length), b"\xff" * length, bytes(length)]
        data[at : at + length] = rng.choice([flipped, flipped, *others])
    return bytes(data[: rng.randint(0, len(data))] if rng.random() < 0.1 else data)


def of_text(rng, text, others):
    """`others` are more texts of its kind, which lend it their words and lines."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        unit = rng.choice([r"[^\n]*\n|.+", r"\w+|\W", r"\d+|\D+"])
        parts, lent = re.findall(unit, text) or [""], re.findall(unit, rng.choice(others))
        at = rng.randrange(len(parts))
        new = rng.choice([rng.choice(WORDS), rng.choice(lent), parts[at], ""])
        parts[at] = rng.choice([new, new + parts[at]])
        text = "".join(parts)
    data = text.encode(rng.choice(["utf-8"] * 9 + ["utf-16"]))
    return of_bytes(rng, data) if rng.random() < 0.1 else data


def of_body(rng, body):
    if rng.random() < 0.15:
        return of_bytes(rng, body)
    tree = cbor2.loads(body)
    for _ in range(rng.choice([1, 1, 2])):
        tree = _of_value(rng, tree, chance=1)
    return cbor2.dumps(tree)


def _of_value(rng, value, chance=0.85):
    if rng.random() > chance or not value:
        return rng.choice(VALUES)
    if isinstance(value, list):
        at = rng.randrange(len(value))
        changed = [_of_value(rng, value[at])]
        return value[:at] + rng.choice([*[changed] * 10, [], [value[at]] * 2]) + value[at + 1 :]
    if isinstance(value, dict):
        key = rng.choice(list(value))
        rest = {other: each for other, each in value.items() if other != key}
        return rest if rng.random() < 0.2 else value | {key: _of_value(rng, value[key])}
    if isinstance(value, bytes):
        return of_bytes(rng, value)
    return rng.choice(NUMBERS if isinstance(value, int | float) else WORDS)
