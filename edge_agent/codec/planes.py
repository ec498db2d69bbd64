"""Lossless coding of small integers, as bit planes through zstd.

Each chunk's magnitudes lose `shift` low bits, which go as they are. Plane k then holds, for each
value that is at least k, whether it is above k; so planes shrink as they rise, and each has one
skew for zstd's Huffman stage to exploit. Rare values past the last plane go as 32-bit numbers.
Last come the signs of what is not zero.

Huffman spends at least a bit on each byte of a plane, which is too much for a chunk that is nearly
all zeros. Such a chunk goes as the gaps between its other values, and their magnitudes, each
coded as above.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import zstandard
from numpy.typing import NDArray

from edge_agent.errors import BadInput

Integers = NDArray[np.int32]
_Reader = zstandard.ZstdDecompressionReader

LARGEST = 2**30 - 1
_CHUNK = 1 << 20
_PLANES = 24
_SPARSE, _SPARSE_SHARE = 255, 0.15  # a first byte that is no shift
# A zstd block has a header and a code table of its own, which a short plane cannot repay.
_OWN_BLOCK_BYTES = 160
_FORMAT = zstandard.FORMAT_ZSTD1_MAGICLESS
# Noise has no repeats worth finding, and short chance matches cost more than they save.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, window_log=17, format=_FORMAT
)


def pack(values: Integers) -> bytes:
    return pack_chunks(values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK))


def pack_chunks(chunks: Iterable[Integers]) -> bytes:
    """Each must be as long as `unpack_chunks` gives it."""
    stream = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compressobj()
    packed = []
    for chunk in chunks:
        for part in _parts(chunk):
            packed.append(stream.compress(part))
            if len(part) >= _OWN_BLOCK_BYTES:
                packed.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*packed, stream.flush()])


def unpack(data: bytes, count: int) -> Integers:
    values = np.empty(count, np.int32)
    for place, chunk in enumerate(unpack_chunks(data, count)):
        values[place * _CHUNK : (place + 1) * _CHUNK] = chunk
    return values


def unpack_chunks(data: bytes, count: int) -> Iterator[Integers]:
    """Never inflates more than `count` values need, whatever the data claims."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 20, format=_FORMAT)
    try:
        with decompressor.stream_reader(data) as reader:
            for start in range(0, count, _CHUNK):
                yield _chunk(reader, min(_CHUNK, count - start))
            if reader.read(1):
                raise ValueError("it is too long")
    except (zstandard.ZstdError, ValueError) as error:
        raise BadInput(f"the data does not hold {count:,} values: {error}") from None


def _parts(values: Integers) -> Iterator[bytes]:
    places = np.flatnonzero(values)
    others = values[places]
    if len(places) < _SPARSE_SHARE * len(values):
        yield bytes([_SPARSE]) + len(places).to_bytes(3)
        if len(places):
            yield from _planes(np.diff(places, prepend=-1).astype(np.int32) - 1)
            yield from _planes(np.abs(others) - 1)
    else:
        yield from _planes(np.abs(values))
    yield np.packbits(others < 0).tobytes()


def _planes(magnitudes: Integers) -> Iterator[bytes]:
    # The median, because a few small tensors on fine steps must not set the shift for all.
    shift = max(0, int(np.median(magnitudes[:: 1 + len(magnitudes) // 4096])).bit_length() - 1)
    yield bytes([shift])
    rising = magnitudes >> shift
    for plane in range(_PLANES):
        if not len(rising):
            break
        above = rising > plane
        yield np.packbits(above).tobytes()
        rising = rising.compress(above)
    yield rising.astype("<u4").view(np.uint8).reshape(-1, 4).T.tobytes()
    for bit in range(shift):
        yield np.packbits((magnitudes >> bit) & 1).tobytes()


def _chunk(reader: _Reader, count: int) -> Integers:
    if (first := _take(reader, 1)[0]) != _SPARSE:
        values = _magnitudes(reader, first, count)
        places = np.flatnonzero(values)
    else:
        values, others = np.zeros(count, np.int32), int.from_bytes(_take(reader, 3))
        if others == 0:
            return values
        gaps = _magnitudes(reader, _take(reader, 1)[0], min(others, count))
        places = np.cumsum(gaps + 1, dtype=np.int64) - 1
        if others > count or places[-1] >= count:
            raise ValueError("it is too long")
        values[places] = _magnitudes(reader, _take(reader, 1)[0], others) + 1
    values[places.compress(_bits(reader, len(places)))] *= -1
    return values


def _magnitudes(reader: _Reader, shift: int, count: int) -> Integers:
    values = np.zeros(count, np.int32)
    rising = np.arange(count)
    for plane in range(_PLANES):
        if not len(rising):
            break
        rising = rising.compress(_bits(reader, len(rising)))
        values[rising] = plane + 1
    columns = np.frombuffer(_take(reader, 4 * len(rising)), np.uint8).reshape(4, -1)
    escaped = np.ascontiguousarray(columns.T).view("<u4").ravel()
    if shift > 29 or max(int(escaped.max(initial=0)), int(values.max())) << shift > LARGEST:
        raise ValueError("a value is out of range")
    values[rising] = escaped
    values <<= shift
    for bit in range(shift):
        values |= _bits(reader, count).astype(np.int32) << bit
    return values


def _bits(reader: _Reader, count: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(_take(reader, (count + 7) // 8), np.uint8)
    return np.unpackbits(packed, count=count).view(np.bool_)


def _take(reader: _Reader, size: int) -> bytes:
    data = reader.read(size)
    if len(data) < size:
        raise ValueError("it ends early")
    return data
