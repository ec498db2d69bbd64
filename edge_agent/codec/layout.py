"""What a fleet's model is made of: the part of it that no version changes."""

import hashlib
import math
import re
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import cbor2


@dataclass(frozen=True)
class Entry:
    """One entry of the state dict. A tied weight's later names are `same_as` its first."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    same_as: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        role = "trainable" if self.trainable else "frozen"
        tie = f", tied to {self.same_as}" if self.same_as else ""
        return f"{role} {self.dtype} {list(self.shape)}{tie}"


@dataclass(frozen=True)
class Layout:
    """`frozen_digest` is the hash of the frozen tensors, which travel only in the grant."""

    entries: tuple[Entry, ...]
    frozen_digest: bytes

    @classmethod
    def from_wire(cls, wire: Any) -> Layout:
        entries, frozen_digest = wire
        return cls(
            tuple(Entry(name, tuple(shape), *rest) for name, shape, *rest in entries), frozen_digest
        )

    def to_wire(self) -> Any:
        return [[astuple(entry) for entry in self.entries], self.frozen_digest]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(cbor2.dumps(self.to_wire())).digest()

    @cached_property
    def trainable(self) -> list[tuple[Entry, slice]]:
        """Each trainable tensor, and its place in the flat vector of weights."""
        places, start = [], 0
        for entry in self.entries:
            if entry.trainable and entry.same_as is None:
                places.append((entry, slice(start, start + entry.size)))
                start += entry.size
        return places

    @property
    def parameters(self) -> int:
        return self.trainable[-1][1].stop if self.trainable else 0

    @property
    def frozen_bytes(self) -> int:
        own = (each for each in self.entries if not each.trainable and each.same_as is None)
        return sum(each.size * int(re.sub(r"\D", "", each.dtype) or 8) // 8 for each in own)

    def difference(self, fleet: Layout) -> str | None:
        """The first way in which this recipe's model is not the fleet's."""
        ours = {entry.name: entry for entry in self.entries}
        theirs = {entry.name: entry for entry in fleet.entries}
        for name in theirs | ours:
            if ours.get(name) != theirs.get(name):
                here, there = ours.get(name, "absent"), theirs.get(name, "absent")
                return f"{name} is {here} in the recipe, and {there} in the fleet's model"
        if self.entries != fleet.entries:
            return "the recipe declares its layers in another order than the fleet's model"
        return None
