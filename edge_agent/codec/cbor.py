"""CBOR that another node wrote. Only plain data of a bounded size reaches the decoder.

cbor2 has no limit on items, so each byte of input could cost a hundred of memory. It also acts on
tags, which can share references, compile patterns and do arithmetic on huge numbers.
"""

from typing import Any

import cbor2

from edge_agent.errors import BadInput

DEEPEST = 16
MOST_ITEMS = 100_000
MOST_KEYS = 1000  # in one map

_BYTES, _TEXT, _ARRAY, _MAP, _TAG = range(2, 7)
_ONE_BYTE, _EIGHT_BYTES = 24, 27  # a head's low bits, where a number follows it


def loads(data: bytes, most_items: int = MOST_ITEMS) -> Any:
    _check(data, most_items)
    try:
        return cbor2.loads(data)
    except cbor2.CBORError, ValueError:
        raise BadInput("it is not valid CBOR") from None


def _check(data: bytes, most_items: int) -> None:
    """Reads only the heads, and counts a container's items as soon as it claims them."""
    at, items = 0, 1
    unread = [(1, False)]  # for each open container: the items left, and whether it is a map
    while unread:
        left, is_map = unread.pop()
        if not left:
            continue
        unread.append((left - 1, is_map))
        major, size, at = _head(data, at)
        # Text is hashed with a secret, so no choice of keys can make a map slow.
        if is_map and left % 2 == 0 and major != _TEXT:
            raise BadInput("it has a key that is not text")
        if major in (_BYTES, _TEXT):
            at += size
        elif major in (_ARRAY, _MAP):
            if major == _MAP and size > MOST_KEYS:
                raise BadInput(f"it has a map of more than {MOST_KEYS:,} keys")
            size *= 2 if major == _MAP else 1
            if (items := items + size) > most_items:
                raise BadInput(f"it has more than {most_items:,} items")
            if len(unread) > DEEPEST:
                raise BadInput(f"it is nested more than {DEEPEST} deep")
            unread.append((size, major == _MAP))
    if at != len(data):
        raise BadInput("it is cut short" if at > len(data) else "it has bytes left over")


def _head(data: bytes, at: int) -> tuple[int, int, int]:
    """An item's major type, its number or length, and where its content begins."""
    if at >= len(data):
        raise BadInput("it is cut short")
    major, low = divmod(data[at], 32)
    if major == _TAG or low > _EIGHT_BYTES:
        raise BadInput("it has a tag, or an item of no stated length")
    if low < _ONE_BYTE:
        return major, low, at + 1
    end = at + 1 + (1 << low - _ONE_BYTE)
    return major, int.from_bytes(data[at + 1 : end]), end
