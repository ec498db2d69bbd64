"""Settings files, in TOML."""

import re
import tomllib
from pathlib import Path
from typing import Any

from edge_agent.errors import BadInput
from edge_agent.readers.text import read_text

MAX_CHARACTERS = 1_000_000
MAX_DOTS = 4000  # tomllib takes memory by the square of the dots in a key

# What a faulty line looks like, and the cure. The first that matches is given.
_HINTS = {
    r"[“”‘’]": 'use straight quotes ("), not curly ones',  # noqa: RUF001
    r"\xa0": "the line holds a non-breaking space; type it again",
    r'=\s*"[^"]*\\': "put a path with backslashes in single quotes",
    r"=\s*-?\d+(,\d+)+\s*(#|$)": "write a number with a decimal point and no commas",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in small letters",
    r"^\s*[\w.-]+\s*:": "write a setting as name = value",
    r"^\s*(;|//)": "start a comment with #",
    r"=\s*(?!true\b|false\b)[\d.]*\s*[A-Za-z]": 'put text in quotes, as in "6h"',
}


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_CHARACTERS)
    if text.count(".") > MAX_DOTS:
        raise BadInput(f"{path} has more than {MAX_DOTS:,} dots, too many for a settings file")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(_explain(path, error)) from None
    except RecursionError, ValueError:
        raise BadInput(f"{path} holds a value that is too long or nested too deeply") from None


def _explain(path: Path, error: tomllib.TOMLDecodeError) -> str:
    lines = error.doc.rstrip().split("\n")[: error.lineno]
    number, line, cause = len(lines), lines[-1][:200], error.msg
    if cause.startswith("Cannot overwrite"):
        cause = "this is set twice"
    else:
        cause = next((hint for sign, hint in _HINTS.items() if re.search(sign, line)), cause)
    return f"{path}, line {number}: {line.strip()!r} is not valid TOML: {cause}"
