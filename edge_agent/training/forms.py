"""How a block's records are laid out as bytes. Each is its target, then its input.

An `array` input has one dtype and shape for the block. An `image` is the bytes of its file. A
`tensor` is the CBOR of its dtype, shape and values, for inputs whose shape varies.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import cbor2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edge_agent.readers.records import decode_image
from store import records

Encoding = Literal["array", "image", "tensor"]


@dataclass(frozen=True)
class Form:
    """`classes` are those that the targets counted when the block was added.

    Without `keeps_grey`, the pictures were checked only as colour, and must be fed that way.
    """

    encoding: Encoding
    input_dtype: str
    input_shape: tuple[int, ...]
    target_dtype: str
    target_shape: tuple[int, ...]
    classes: tuple[str, ...] | None
    keeps_grey: bool = False

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Form:
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()})  # type: ignore[arg-type]

    def to_stored(self) -> dict[str, Any]:
        return asdict(self)

    @cached_property
    def _row(self) -> np.dtype[np.void]:
        fields = [("target", self.target_dtype, self.target_shape)]
        if self.encoding == "array":
            fields.append(("input", self.input_dtype, self.input_shape))
        return np.dtype(fields)

    def encode(self, source: Any, target: NDArray[Any]) -> bytes:
        """`source` is a `tensor`'s array, or the path of an `image`."""
        if self.encoding == "image":
            body: bytes = source.read_bytes()
        else:
            body = cbor2.dumps([source.dtype.str, source.shape, source.tobytes()])
        return target.tobytes() + body

    def encode_rows(self, inputs: NDArray[Any], targets: NDArray[Any]) -> list[bytes]:
        rows = np.empty(len(inputs), self._row)
        rows["input"], rows["target"] = inputs, targets
        encoded: list[bytes] = rows.view(f"V{self._row.itemsize}").tolist()
        return encoded

    def mapped(self, path: Path, count: int) -> Tensor:
        """An `array` block, as a row of bytes for each record."""
        whole = records.map_records(path, count * self._row.itemsize)
        return torch.frombuffer(whole, dtype=torch.uint8).view(count, -1)

    def pick(self, mapped: Tensor, positions: NDArray[np.int64]) -> tuple[Any, NDArray[Any]]:
        """As `read`, from what `mapped` gave."""
        cut = self._row["target"].itemsize
        inputs = mapped[:, cut:].index_select(0, torch.from_numpy(positions)).numpy()
        return self._typed(inputs, mapped.numpy()[positions, :cut])

    def _typed(self, inputs: NDArray[Any], targets: NDArray[Any]) -> tuple[Any, NDArray[Any]]:
        return (
            inputs.view(self.input_dtype).reshape(-1, *self.input_shape),
            targets.view(self.target_dtype).reshape(-1, *self.target_shape),
        )

    def read(self, path: Path, positions: Sequence[int]) -> tuple[Any, NDArray[Any]]:
        """Inputs, as one array or a list of them, and targets."""
        if self.encoding == "array":
            # In torch's memory, whose alignment makes matrix products faster.
            targets, inputs = (
                torch.empty(len(positions), self._row[name].itemsize, dtype=torch.uint8).numpy()
                for name in ("target", "input")
            )
            records.read_equal_records(path, positions, targets, inputs)
            return self._typed(inputs, targets)
        found, size = records.read_records(path, positions), self._row.itemsize
        targets = np.frombuffer(b"".join(record[:size] for record in found), self._row)["target"]
        decode = decode_image if self.encoding == "image" else _decode_tensor
        return [decode(record[size:]) for record in found], targets.copy()


def _decode_tensor(data: bytes) -> NDArray[Any]:
    dtype, shape, values = cbor2.loads(data)
    return np.frombuffer(values, dtype).reshape(shape).copy()
