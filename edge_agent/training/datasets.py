"""A data file or folder, read and checked, on its way to becoming a block."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_agent.errors import BadInput
from edge_agent.readers.records import decode_image, list_images, read_csv, read_npz
from edge_agent.training.forms import Encoding, Form
from edge_agent.training.labels import to_targets
from edge_agent.training.recipe import Recipe

HASH_BYTES = 16
_VALUES_AT_ONCE = 1 << 20
_TABLES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Dataset:
    """`sources` is one array, a list of arrays, or a list of image paths."""

    form: Form
    sources: Any
    targets: NDArray[Any]
    columns: list[str] | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def inputs(self, indices: Sequence[int]) -> Any:
        if self.form.encoding == "array":
            return self.sources[indices]
        if self.form.encoding == "tensor":
            return [self.sources[index] for index in indices]
        return [_open_image(self.sources[index]) for index in indices]

    def name(self, index: int) -> str:
        return str(self.sources[index]) if self.form.encoding == "image" else f"record {index + 1}"

    def encoded(self, indices: Sequence[int]) -> Iterator[bytes]:
        if self.form.encoding != "array":
            return (self.form.encode(self.sources[at], self.targets[at]) for at in indices)
        at_once = 1 + _VALUES_AT_ONCE // max(1, self.sources[0].size)
        spans = (np.array(indices[at : at + at_once]) for at in range(0, len(indices), at_once))
        return chain.from_iterable(
            self.form.encode_rows(self.sources[some], self.targets[some]) for some in spans
        )

    def hashes(self, key: bytes) -> list[bytes]:
        """Of the values alone, so that no other file type, dtype or label hides a copy."""
        keyed = hashlib.blake2b(key=key, digest_size=HASH_BYTES)

        def digest(values: NDArray[np.float32]) -> bytes:
            hasher = keyed.copy()
            hasher.update(values.data)
            return hasher.digest()

        return [digest(values) for values in self._canonical()]

    def _canonical(self) -> Iterator[NDArray[np.float32]]:
        at_once = (
            _VALUES_AT_ONCE // max(1, self.sources[0].size) if self.form.encoding == "array" else 0
        )
        for start in range(0, len(self), at_once + 1):
            some = np.asarray(self.inputs(range(start, min(len(self), start + at_once + 1))))
            # Adding zero turns -0.0 into 0.0.
            values = some.astype("<f4", order="C") + np.float32(0)
            _scale_to_bytes(values.reshape(len(values), -1))
            if values.ndim == 4 and values.shape[1] == 3:
                # A grey picture is the same record whether it was saved with one channel or three.
                yield from (each[0] if (each == each[0]).all() else each for each in values)
            else:
                yield from values.reshape(len(values), -1)


def read_dataset(
    recipe: Recipe, path: Path, label: str | None, known_columns: Sequence[str] | None
) -> Dataset:
    if not path.exists():
        raise BadInput(f"there is no file or folder {path}")
    suffix, columns = path.suffix.lower(), None
    encoding: Encoding = "array"
    sources: Any
    labels: Any
    if recipe.read is not None and (suffix != ".npz" and label is None):
        sources, labels = _by_recipe(recipe, path)
        encoding = "array" if isinstance(sources, np.ndarray) else "tensor"
    elif path.is_dir():
        sources, labels = zip(*list_images(path), strict=True)
        encoding = "image"
    elif suffix == ".npz":
        sources, labels = read_npz(path)
    elif suffix in _TABLES:
        sources, labels, columns = read_csv(
            path, label or recipe.label, recipe.columns or known_columns
        )
    else:
        raise BadInput(
            f"{path} is not .npz, .csv or a folder of images, and the recipe defines no "
            "read(path); save a spreadsheet as CSV"
        )
    if encoding == "array":
        sources = _storable(sources, str(path))
    try:
        targets = to_targets(np.asarray(labels), recipe.classes)
    except BadInput as fault:
        raise BadInput(f"{path}: {fault}") from None
    if targets.size == len(targets) and recipe.own_loss is None:
        targets = targets.reshape(-1)
    dtype, shape = (sources.dtype.str, sources.shape[1:]) if encoding == "array" else ("", ())
    classes = tuple(recipe.classes) if recipe.classes else None
    target = targets.dtype.str, targets.shape[1:]
    form = Form(encoding, dtype, shape, *target, classes, keeps_grey=encoding == "image")
    return Dataset(form, sources, targets, columns)


def _scale_to_bytes(records: NDArray[np.float32]) -> None:
    """Pixels saved from 0 to 1 are the same record as the picture that they came from."""
    scaled = records.clip(-1, 2) * np.float32(255)
    whole = np.rint(scaled)
    are_pixels = ((records >= 0) & (records <= 1) & (abs(scaled - whole) < 1e-4)).all(axis=1)
    records[are_pixels] = whole[are_pixels]


def _by_recipe(recipe: Recipe, path: Path) -> tuple[Any, NDArray[Any]]:
    assert recipe.read is not None
    with recipe.blamed(f"failed to read {path} as pairs of input and label"):
        pairs = [(np.asarray(source), np.asarray(label)) for source, label in recipe.read(path)]
        labels = np.array([label for _, label in pairs])
    if not pairs:
        raise BadInput(f"the recipe's read() found no records in {path}")
    sources = [_storable(source, f"{path}, record {n}") for n, (source, _) in enumerate(pairs, 1)]
    alike = len({(source.dtype, source.shape) for source in sources}) == 1
    return np.stack(sources) if alike else sources, labels


def _storable(values: NDArray[Any], name: str) -> NDArray[Any]:
    """In a type that torch computes with."""
    if values.dtype.kind not in "biuf":
        raise BadInput(f"{name}: inputs must be numbers, not {values.dtype}")
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype("<f4", copy=False)
        if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
            raise BadInput(f"{name} holds a value that is not a finite 32-bit number")
        return values
    if values.dtype.kind == "u" and values.itemsize > 1:
        return values.astype("<i4" if values.itemsize == 2 else "<i8")
    return values.astype(values.dtype.newbyteorder("<"), copy=False)


def _open_image(path: Path) -> NDArray[np.uint8]:
    try:
        return decode_image(path.read_bytes())
    except (BadInput, OSError) as fault:
        raise BadInput(f"{path}: {fault}") from None
