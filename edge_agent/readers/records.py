"""Labelled records: arrays in an .npz file, rows of a CSV file, or a folder of images."""

import io
import math
import sys
import warnings
import zipfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from edge_agent.errors import BadInput
from edge_agent.readers.table import Table, column_key, plain_number, read_table
from edge_agent.readers.text import open_bytes
from scheduler.units import format_size

MAX_ARRAY_BYTES = 4_000_000_000
MAX_PIXELS = 64_000_000
CELLS_AT_ONCE = 50_000

LABEL_NAMES = ("label", "labels", "class", "target", "y")
IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".webp", ".pbm", ".pgm", ".ppm", ".pnm"}
# What operating systems and cameras leave beside pictures.
_CLUTTER_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_CLUTTER_NAMES |= {"icon\r"}
_CLUTTER_SUFFIXES = {".db", ".ini", ".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".aae", ".lnk"}


def read_npz(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    """The arrays `x` and `y`, with one record in each row."""
    with open_bytes(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                x, y = _array(path, archive, "x"), _array(path, archive, "y")
        except BadInput, MemoryError:
            raise
        except Exception as error:  # Each decompressor, and numpy's tokenizer, has its own.
            raise BadInput(
                f"{path} is damaged or is not an .npz file ({error}); "
                "write it with numpy.savez(file, x=..., y=...)"
            ) from None
    if x.dtype.kind not in "biuf" or y.dtype.kind not in "biufUS":
        raise BadInput(
            f"{path}: x must hold real numbers and y numbers or names, not {x.dtype} and {y.dtype}"
        )
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
        raise BadInput(
            f"{path}: x has shape {x.shape} and y has shape {y.shape}; "
            "both need one row for each record"
        )
    if x.size == 0 or y.size == 0:
        raise BadInput(f"{path} holds no records")
    for name, array in ("x", x), ("y", y):
        if array.dtype.kind == "f":
            rest = tuple(range(1, array.ndim))
            finite = np.isfinite(array.min(axis=rest)) & np.isfinite(array.max(axis=rest))
            if not finite.all():
                raise BadInput(
                    f"{path}: record {finite.argmin()} (counting from 0) has a NaN or infinite "
                    f"value in {name}; {(~finite).sum()} of {len(finite)} records do"
                )
    return x, y


def _array(path: Path, archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    members = archive.namelist()
    member = next((each for each in (f"{name}.npy", f"{name.upper()}.npy") if each in members), "")
    if not member:
        found = ", ".join(each.removesuffix(".npy") for each in members[:10]) or "nothing"
        raise BadInput(f"{path} has no array called {name}; it holds {found}")
    npy = np.lib.format
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise BadInput(
                f"{path}: {name} holds Python objects, which are not safe to load; "
                "save it as numbers, or as text with .astype(str)"
            )
        if math.prod(shape) * dtype.itemsize > MAX_ARRAY_BYTES:
            raise _too_large(path)
        file.seek(0)
        array: NDArray[Any] = npy.read_array(file, allow_pickle=False)
    if dtype.kind == "S":
        return np.strings.decode(array, "utf-8")
    return array.astype(dtype.newbyteorder("="), copy=False)  # torch takes no other byte order


def _too_large(path: Path) -> BadInput:
    return BadInput(f"{path} holds more than {format_size(MAX_ARRAY_BYTES)} of records; split it")


def read_csv(
    path: Path, label: str | None, columns: Sequence[str] | None
) -> tuple[NDArray[np.float32], list[str], list[str]]:
    """The features, the labels, and the names of the features' columns."""
    table = read_table(path, *(LABEL_NAMES if label is None else [label]))
    label_index = _label_column(table, label, columns or ())
    indices = _feature_columns(table, label_index, columns)
    mark = table.decimal_mark([*indices, label_index])

    values = bytearray()  # grows in place, where joining arrays would need twice the memory
    labels: list[str] = []
    rows = table.rows()
    while chunk := list(islice(rows, max(1, CELLS_AT_ONCE // len(table.header)))):
        values += _features(table, chunk, indices, mark).tobytes()
        if len(values) > MAX_ARRAY_BYTES:
            raise _too_large(path)
        labels += [_label(table, line, cells, label_index, mark) for line, cells in chunk]
    if not labels:
        raise BadInput(f"{path} has a header but no records")
    x = np.frombuffer(values, np.float32).reshape(len(labels), len(indices))
    return x, labels, [table.header[index] for index in indices]


def _label_column(table: Table, label: str | None, features: Sequence[str]) -> int:
    if label is None:
        keys = {column_key(name) for name in table.header} - {column_key(f) for f in features}
        names = [name for name in LABEL_NAMES if name in keys]
        if len(names) > 1 and "y" in names:
            names.remove("y")  # beside a column called label, y is a coordinate
        if len(names) > 1:
            raise BadInput(f"{table.path}: say with --label whether it is {' or '.join(names)}")
        if names == ["y"] and {"x", "z"} <= keys:
            names = []
    else:
        names = [label]
    index = table.column(*names)
    if index is None:
        missing = "label column; name one with --label" if label is None else f"column {label!r}"
        raise BadInput(f"{table.path} has no {missing}. Its columns are {table.describe_columns()}")
    return index


def _feature_columns(table: Table, label_index: int, columns: Sequence[str] | None) -> list[int]:
    positions: dict[str, list[int]] = {}
    for index, name in enumerate(table.header):
        positions.setdefault(column_key(name), []).append(index)
    if columns is None:
        # A column with no name is a margin, or the row numbers that pandas and R write.
        columns = [
            name
            for index, name in enumerate(table.header)
            if index != label_index and column_key(name) not in ("", "unnamed: 0")
        ]
        _refuse_unnamed_values(table, [index for index in positions.get("", []) if index > 0])
    indices = []
    for name in columns:
        found = positions.get(column_key(name), [])
        if len(found) != 1:
            raise BadInput(
                f"{table.path} has {'more than one' if found else 'no'} column {name!r}. "
                f"Its columns are {table.describe_columns()}"
            )
        indices += found
    if label_index in indices:
        raise BadInput(f"{table.path}: {table.header[label_index]!r} is both label and feature")
    if not indices:
        raise BadInput(f"{table.path} has a label column and no other")
    return indices


def _refuse_unnamed_values(table: Table, unnamed: Sequence[int]) -> None:
    for line, cells in table.rows() if unnamed else ():
        for index in unnamed:
            if cells[index].strip():
                raise BadInput(f"{table.path}, line {line}: column {index + 1} has no name")


def _features(
    table: Table, chunk: Sequence[tuple[int, list[str]]], indices: Sequence[int], mark: str
) -> NDArray[np.float32]:
    texts = [cells[index] for _, cells in chunk for index in indices]
    try:
        # Nearly always every cell is plain, and float() is ten times as fast as plain_number().
        plain = texts if mark == "." else [t.replace(".", "?").replace(",", ".") for t in texts]
        numbers = list(map(float, plain))
    except ValueError:
        numbers = [float(plain_number(text, mark) or "nan") for text in texts]
    with np.errstate(over="ignore"):
        values = np.array(numbers, np.float32)
    finite = np.isfinite(values)
    if finite.all():
        return values

    position = int(finite.argmin())
    row, column = divmod(position, len(indices))
    text = texts[position].strip()
    if not text:
        fault = "the cell is empty"
    elif plain_number(text, mark):
        fault = f"{text} is too large for float32"
    elif plain_number(text, "," if mark == "." else "."):
        fault = f"{text} does not use {mark!r} for decimals, as the numbers before it do"
    else:
        fault = f"{text[:40]!r} is not a finite number"
    raise _bad_cell(table, chunk[row][0], indices[column], fault)


def _label(table: Table, line: int, cells: Sequence[str], index: int, mark: str) -> str:
    text = cells[index].strip()
    if not text:
        raise _bad_cell(table, line, index, "the label is empty")
    if "," in text or (mark == "," and "." in text):
        text = plain_number(text, mark) or text  # a regression's target
    return sys.intern(text)


def _bad_cell(table: Table, line: int, index: int, fault: str) -> BadInput:
    return BadInput(f"{table.path}, line {line}, column {table.header[index]!r}: {fault}")


def list_images(folder: Path) -> list[tuple[Path, str]]:
    """Every image with its class, which is the name of the subfolder that it is under."""
    images: list[tuple[Path, str]] = []
    try:
        for entry in _entries(folder):
            if entry.is_dir():
                images += [(path, entry.name) for path in _images_under(entry, set())]
            elif entry.suffix.lower() in IMAGE_SUFFIXES:
                raise BadInput(f"{entry} has no class; put it in a subfolder named after its class")
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None
    if not images:
        raise BadInput(f"{folder} holds no images; it needs one subfolder of images for each class")
    return images


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith((".", "~$")) and entry.name.lower() not in _CLUTTER_NAMES
    )


def _images_under(folder: Path, seen: set[Path]) -> list[Path]:
    if folder.resolve() in seen:  # a link back to a folder above
        return []
    seen.add(folder.resolve())
    images = []
    for entry in _entries(folder):
        if entry.is_dir():
            images += _images_under(entry, seen)
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            images.append(entry)
        elif entry.suffix.lower() not in _CLUTTER_SUFFIXES:
            raise BadInput(f"{entry} is not a {_formats()} image; convert it or move it away")
    return images


def _formats() -> str:
    return f"{', '.join(IMAGE_FORMATS[:-1])} or {IMAGE_FORMATS[-1]}"


def decode_image(data: bytes) -> NDArray[np.uint8]:
    """Channels, rows and columns, upright. Grey has one channel and colour three."""
    too_large = BadInput(f"the image has more than {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about sizes that are refused next, and odd EXIF
            with Image.open(io.BytesIO(data), formats=IMAGE_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                pixels = _eight_bit(_upright(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadInput(f"it is not a {_formats()} image") from None
    except BadInput, MemoryError:
        raise
    except Exception as error:  # Pillow lets through whatever damage makes its parsers raise.
        raise BadInput(f"the image is damaged: {error}") from None
    return np.atleast_3d(pixels).transpose(2, 0, 1).copy()


def _upright(image: Image.Image) -> Image.Image:
    # Pillow would write the EXIF data back, which fails on any odd tag. It keeps what it has read.
    image.load()
    image.getexif()
    image.info.pop("exif", None)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _eight_bit(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these at 255. The scale is fixed, so brightness keeps its meaning.
        white = 1 if image.mode == "F" else 65535
        levels = np.asarray(image, np.float32)
        if not (levels.min() >= 0 and levels.max() <= white):
            raise BadInput(f"the image has values outside 0 to {white}; save it with 8 or 16 bits")
        return np.asarray(np.rint(levels * (255 / white)), np.uint8)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary, so show it on white as a viewer does.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert(mode))
