"""From labels as a file gives them to the targets that the loss takes."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_agent.errors import BadInput


def to_targets(labels: NDArray[Any], classes: Sequence[str] | None) -> NDArray[Any]:
    """Positions in `classes`, if the recipe has any. Otherwise numbers, whole if all are."""
    is_text = labels.dtype.kind in "US"
    if labels.dtype.kind not in "biufUS":
        raise BadInput(f"labels must be numbers or names, not {labels.dtype}")
    if is_text or (classes and labels.size == len(labels)):
        distinct, first, where = np.unique(labels, return_index=True, return_inverse=True)
        texts = [each.decode() if isinstance(each, bytes) else str(each) for each in distinct]
        rows = first // max(1, labels[0].size)
        values = _positions(texts, classes, rows) if classes else list(map(_required_number, texts))
        labels = np.array(values)[where].reshape(labels.shape)
    if not np.isfinite(labels).all():
        record = np.flatnonzero(~np.isfinite(labels).reshape(len(labels), -1).all(axis=1))[0]
        raise BadInput(f"the label of record {record + 1} is not a finite number")
    whole = labels.dtype.kind != "f" or ((labels % 1 == 0) & (abs(labels) < 2**24)).all()
    return labels.astype(np.int64 if whole else np.float32)


def _positions(texts: list[str], classes: Sequence[str], first_rows: NDArray[Any]) -> list[int]:
    exact = {name: position for position, name in enumerate(classes)}
    loose = {_plain(name): position for name, position in exact.items()}
    if len(loose) < len(exact):
        loose = {}  # These classes differ only in case or spelling, so nothing else may match.
    # Where classes are named by numbers, a number is a name and never a position.
    if all(_number(name) is None for name in classes) and all(
        _number(t) is not None for t in texts
    ):
        loose = {_plain(str(position)): position for position in range(len(classes))}
    unknown = [text for text in texts if text not in exact and _plain(text) not in loose]
    if unknown:
        raise BadInput(
            f"unknown label{'s' * (len(unknown) > 1)} {_some(unknown)}, "
            f"first in record {first_rows[texts.index(unknown[0])] + 1}; "
            f"the recipe's {len(classes)} CLASSES are {_some(classes)}"
        )
    return [exact[text] if text in exact else loose[_plain(text)] for text in texts]


def _plain(text: str) -> str:
    number = _number(text)
    return (
        " ".join(unicodedata.normalize("NFKC", text).casefold().split())
        if number is None
        else repr(number)
    )


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if np.isfinite(number) else None


def _required_number(text: str) -> float:
    if (number := _number(text)) is None:
        raise BadInput(f"the label {text!r} is not a number, and the recipe defines no CLASSES")
    return number


def _some(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(map(repr, names[:most])) + (", ..." if len(names) > most else "")
